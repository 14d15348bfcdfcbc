"""A Dask cluster, whose every worker process serves as an executor of one task at a time."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import chdir, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from threading import Event, Lock
from typing import Any

import sealfed
from sealfed.base.errors import ConfigError, SealfedError

_CONNECT_SECONDS, _WORKER_SECONDS = 10, 120

# Tasks in one process would share its random state and its working folder.
_ONE_AT_A_TIME = Lock()


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client

    def workers(self) -> list[str]:
        """Their addresses. If there are none, it waits a while for one to start."""
        deadline = time.monotonic() + _WORKER_SECONDS
        while not (found := sorted(self._client.nthreads())):
            if time.monotonic() > deadline:
                raise SealfedError("The cluster has no workers. Start some with dask worker.")
            time.sleep(0.2)
        return found

    def executor(self, worker: str) -> "ClusterWorker":
        return ClusterWorker(self._client, worker)


class ClusterWorker(ThreadPoolExecutor):
    """A task fails with BrokenExecutor if its worker is lost. Dask would wait for that forever."""

    def __init__(self, client: Any, address: str) -> None:
        super().__init__(1)
        self._client, self.address, self._is_closed = client, address, Event()

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # As one callable, so that Dask does not search the arguments for tasks of its own.
        return super().submit(self._call, partial(work, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_closed.set()
        super().shutdown(wait, cancel_futures=cancel_futures)

    def _call(self, task: Callable[[], Any]) -> Any:
        place = {"workers": [self.address], "pure": False}
        future = self._client.submit(_run, sealfed.__version__, str(Path.cwd()), task, **place)
        while not self._is_closed.is_set() and self.address in self._client.nthreads():
            with suppress(TimeoutError):
                return future.result(timeout=1)
        future.cancel()
        raise BrokenExecutor(f"The worker at {self.address} was lost.")


@contextmanager
def connected(address: str | None) -> Iterator[Cluster | None]:
    """The cluster of the scheduler at this address, or None for no address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise ConfigError(
            "A cluster needs Dask. In sealfed's folder, run: pip install '.[cluster]'"
        ) from None
    try:
        if not isinstance(address, str) or not address.strip():
            raise ValueError("it is not an address")
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"No Dask scheduler answers at {address!r}: {error}. Give the address that dask "
            "scheduler printed, as in tcp://127.0.0.1:8786."
        ) from None
    with client:
        yield Cluster(client)


def _run(release: str, folder: str, task: Callable[[], Any]) -> Any:
    """On a worker, in the caller's working folder if that is on a shared disk."""
    if release != sealfed.__version__:
        raise ConfigError(
            f"A worker has sealfed {sealfed.__version__}, and this machine {release}. Install the "
            "same release everywhere."
        )
    with _ONE_AT_A_TIME, chdir(folder) if Path(folder).is_dir() else nullcontext():
        return task()
