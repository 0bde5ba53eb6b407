from tests.fixtures import cli, shared_files  # noqa: F401
from tests.stages import make_stage, stand_ins  # noqa: F401
