import pytest

import runner
from runner.clocks import time_grid
from runner.contract.errors import InputError
from runner.results import read_evaluation
from tests.comparison.runs import edit, make_run


def test_the_statement_gives_value_protocol_and_doubts_in_python_and_in_the_report(tmp_path):
    folder = make_run(tmp_path / "run", clip=[29, 30, 31], fid={"value": 41.237, "comparable": False})
    edit(folder, "protocol.metrics.fid", {"fid_protocol": "clean", "weights": {"inception": "1"}})
    edit(folder, "provenance.assets", {"inception": {"standing": "supplied"}})
    edit(folder, "provenance.runner", "0.1.0")
    edit(folder, "counts.reference", 5000)
    result = read_evaluation(folder)
    protocol = (
        "on 3 samples of the task sana (model a, steps 20, guidance 4.5, seed 0) against 5,000 reference images "
        f"(set r), measured by runner 0.1.0 under protocol {result.protocol_hash[:12]}"
    )
    assert result.statement("clip") == f"clip 30.00 (95% interval 27.52 to 32.48; clip) {protocol}."
    assert result.statement("fid") == (
        f"fid 41.24 (fid; clean preprocessing) {protocol}; too few samples to compare fid with published values; "
        "fid ran on weights that are not known to be the published ones."
    )
    assert result.statement() in runner.write_report(folder).read_text()
    with pytest.raises(InputError, match="no kid"):
        result.statement("kid")


def test_the_statement_names_a_clock_and_a_pinned_model(tmp_path):
    folder = make_run(tmp_path / "run", clip=[29, 30, 31], sampler={"steps": 4, "clock": time_grid("late_p_2", 4)})
    edit(folder, "subject.model", {"digest": "a", "source": "lab/net@1", "standing": "pinned"})
    assert "(model lab/net@1, steps 4, guidance 4.5, clock late_p_2, seed 0)" in read_evaluation(folder).statement()
