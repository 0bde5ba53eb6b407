"""What to tell someone whose stored values this machine does not reproduce."""

import shlex
from itertools import count
from pathlib import Path

from runner.genode.bench import CONFIG_NAME, Bench
from runner.genode.configs import Config
from runner.genode.files import write_json


def offer_collecting_again(bench: Bench, config: Config, *arguments: str | Path) -> None:
    """Keep the config in the output, since a callback's has no file, and name the command that starts from it."""
    write_json(saved := bench.output / CONFIG_NAME, config.model_dump(mode="json", exclude_none=True))
    folders = (bench.output.with_name(f"{bench.output.name}-again-{number}") for number in count(1))
    words = ["runner", "collect", saved, *arguments, "--again", "--output", next(f for f in folders if not f.exists())]
    setup = bench.setup
    words += ["--backend", setup.backend] if setup.backend else []
    words += ["--torch-backend", setup.torch_backend] if setup.torch_backend else []
    words += [word for python in setup.python or [] for word in ("--python", python)]
    words += [word for asset in setup.asset or [] for word in ("--asset", asset)]
    words += ["--device", setup.device]
    bench.replay_remedy = (
        "Stored values replay only on the hardware, libraries and thread count that made them, from the same files. "
        f"To collect them again on this machine, into a new folder, run from this directory:\n"
        f"{shlex.join(map(str, words))}"
    )
