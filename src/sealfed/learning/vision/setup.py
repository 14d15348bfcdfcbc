"""From a config to the images and the trainer of a study that tunes a pretrained image model."""

from dataclasses import replace
from functools import partial

from sealfed.base.errors import DataError
from sealfed.config.settings import Config
from sealfed.data import local_data
from sealfed.data.file_data import FileData
from sealfed.data.images import FixedImageInputs, ImageInputs
from sealfed.data.python_tables import PythonTables
from sealfed.data.schema import Schema
from sealfed.learning.pretrained import ranks
from sealfed.learning.pretrained.adapter import Adapter
from sealfed.learning.pretrained.source import enable_checkpointing, head_of
from sealfed.learning.supervised import Supervised
from sealfed.learning.task import PreparedTask, Setup, TaskInputs
from sealfed.learning.vision.backbone import Backbone, Logits
from sealfed.learning.weights import Weights


def prepare(config: Config, inputs: TaskInputs, tune: str) -> PreparedTask:
    backbone = Backbone.open(config)
    files = partial(_Images, backbone, tune)
    data = local_data.read(config, inputs.sites, inputs.own_name, True, files)
    if tune != "lora":
        return PreparedTask(config, data, partial(_without_adapter, backbone, tune))
    wanted = ranks.of_sites(config, data.names, inputs.identity)
    return PreparedTask(config, data, partial(_with_adapter, backbone, wanted))


def _with_adapter(
    backbone: Backbone, wanted: dict[str, int], config: Config, schema: Schema
) -> Setup:
    adapter = Adapter.on(backbone, config, schema.classes)
    site_ranks = ranks.start(adapter, config, wanted)
    enable_checkpointing(adapter.network, config)
    forward = Logits(adapter.network, backbone)
    return Setup(config, Supervised(adapter, config.train, None, schema, None, forward), site_ranks)


def _without_adapter(backbone: Backbone, tune: str, config: Config, schema: Schema) -> Setup:
    model = backbone.unadapted(schema.classes, tune).to(backbone.source.device)
    enable_checkpointing(model, config)
    forward = Logits(model, backbone)
    weights = Weights(model, config.train.freeze_statistics)
    if tune == "all":
        head = [model.get_submodule(name) for name in head_of(model)]
        weights.new_head = [parameter for module in head for parameter in module.parameters()]
    return Setup(config, Supervised(weights, config.train, None, schema, None, forward))


class _Images(FileData):
    """At the model's own size and normalisation, so the sites sum nothing about their pixels."""

    def __init__(
        self,
        backbone: Backbone,
        tune: str,
        config: Config,
        own: str | None = None,
        given: PythonTables | None = None,
    ) -> None:
        self._backbone = backbone
        self._settings = {"model": backbone.source.as_settings(config) | {"tune": tune}}
        super().__init__(config, own, given)
        self.terms["the images' size, mean and deviation"] = [
            backbone.size,
            backbone.mean,
            backbone.std,
        ]

    def described(self, schema: Schema) -> Schema:
        return replace(super().described(schema), backbone=self._settings)

    def _encoder(self, config: Config) -> ImageInputs:
        found, backbone = super()._encoder(config), self._backbone
        if not isinstance(found, ImageInputs):
            raise DataError(
                f'"{config.model.name}" is an image model, and no column of the data holds '
                "images. If one holds their file names, name their folder in data.images."
            )
        column = self.pool.table[found.names[0]]
        return FixedImageInputs(
            column, config.data.images, backbone.size, backbone.mean, backbone.std
        )
