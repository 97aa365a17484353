"""Every command and its settings. Command `x` is carried out by `hpc_retina.jobs.x.x`."""

from hpc_retina.cli.config import (
    CancelSettings,
    DemoSettings,
    DoctorSettings,
    LogsSettings,
    StatusSettings,
    VerifySettings,
)
from hpc_retina.config.base import Settings
from hpc_retina.ingest.config import ExportSettings, IngestSettings
from hpc_retina.tasks.assessment.config import AssessSettings
from hpc_retina.tasks.enhancement.config import DegradeSettings, EnhanceSettings
from hpc_retina.tasks.grading.config import GradeSettings
from hpc_retina.tasks.segmentation.config import SegmentSettings
from hpc_retina.tasks.synthesis.config import GenerateSettings
from hpc_retina.training.config import TrainSettings
from hpc_retina.tune.config import TuneSettings

COMMANDS: dict[str, type[Settings]] = {
    "demo": DemoSettings,
    "ingest": IngestSettings,
    "train": TrainSettings,
    "tune": TuneSettings,
    "generate": GenerateSettings,
    "degrade": DegradeSettings,
    "enhance": EnhanceSettings,
    "grade": GradeSettings,
    "segment": SegmentSettings,
    "assess": AssessSettings,
    "export": ExportSettings,
    "status": StatusSettings,
    "logs": LogsSettings,
    "cancel": CancelSettings,
    "verify": VerifySettings,
    "doctor": DoctorSettings,
}
