"""Training a CLEVRER extractor."""

from torch import Tensor

from statm_models.data.sources import kind_of, training_videos
from statm_models.families.extractor.config import ExtractorConfig, ExtractorSettings
from statm_models.families.extractor.model import Extractor
from statm_models.tracking.windows import Windows, pictures_of
from statm_models.training.task import Task, TaskContext


class ExtractorTask(Task[Extractor, ExtractorConfig, ExtractorSettings]):
    """Reconstruct windows of video, with a penalty that keeps the slots' variance near the prior's."""

    def __init__(self, model: Extractor, settings: ExtractorSettings, context: TaskContext) -> None:
        super().__init__(model, settings, context)
        videos = training_videos(
            context.data, model.config.size, settings.frames, context.cache, resumes_v0_1=context.resumes_v0_1
        )
        self.examples = Windows(videos, model.config, settings.frames)

    @classmethod
    def defaults_for(
        cls, config: ExtractorConfig, settings: ExtractorSettings, context: TaskContext
    ) -> dict[str, object]:
        kind_of(context.data)  # refuses what is no video data
        return {}

    @classmethod
    def unused(
        cls, config: ExtractorConfig, settings: ExtractorSettings, data: str, from_weights: bool
    ) -> dict[str, str]:
        return {} if settings.kl_weight else {"prior_variance": "kl_weight is 0"}

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model.losses(batch["video"], batch["counted"], check_range=False)
        return losses["image"] + self.settings.kl_weight * losses["kl"], losses

    def default_metric(self, data: str) -> str:
        return "mbo" if kind_of(data) == "annotated" else "mse"

    def pictures(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return pictures_of(self.model, batch)
