"""FFA-LoRA (Sun et al., arXiv 2403.12313): one frozen random A, so the mean of B is exact."""

from sealfed.base.lowrank import A
from sealfed.learning.pretrained import lora_state
from sealfed.methods.base import Learner, Method, Round
from sealfed.methods.lora import keep_own_cut


def ffa_lora(site: Learner) -> Round:
    keep_own_cut(site)
    frozen = {name for name in site.shared if name.endswith(A)}
    trained = lora_state.padded(site.train(site.personal, frozen=frozen), site.shared)
    site.shared = yield from site.average({name: trained[name] for name in trained.keys() - frozen})
    keep_own_cut(site)


METHOD = Method(ffa_lora, finish=keep_own_cut, trains="adapter")
