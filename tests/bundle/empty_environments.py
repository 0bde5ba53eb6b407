"""The command line with environments that hold nothing, so that a `local` bundle is small."""

import runner.session
from runner.backends.environments import Environment
from runner.cli import main

runner.session.load_environment = lambda name, _: Environment(name)
main()
