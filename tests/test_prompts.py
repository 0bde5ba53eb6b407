import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.catalog import MANIFESTS
from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.running.samples import balanced, file_stems, with_seeds
from runner.sets.matching import with_prompts
from runner.sets.model import ImageSet
from runner.sets.prompts import check_prompts, read_prompts

EXPECTED = [("1", "a café, at night"), ("2", 'a "big" 猫; {x}')]
CLEAN = 'id,prompt\n1,"a café, at night"\n2,"a ""big"" 猫; {x}"\n'
RECORDS = [{"id": int(id), "prompt": prompt} for id, prompt in EXPECTED]


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(folder / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", CLEAN),
        ("P.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("p.csv", CLEAN.replace("\n", "\r")),
        ("p.csv", 'sep=;\nID ; Prompt;\n1;a café, at night;\n;;\n2;"a ""big"" 猫; {x}";\n'),
        ("p.csv", "Prompts\nExported on Monday, by hand\n\n" + CLEAN + "\n,\n"),
        ("p.csv", CLEAN.replace("\n2,", "\nid,prompt\n2,")),
        ("p.txt", 'id\tcaption\r\n1\ta café, at night\r\n2\t"a ""big"" 猫; {x}"\r\n'.encode("utf-16")),
        ("p.csv", 'text,file name\n"a café, at night",1.PNG\n"a ""big"" 猫; {x}",.\\2.jpg'),
        ("p.json", json.dumps(RECORDS, indent=2).encode("utf-16")),
        ("p.json", json.dumps({"prompts": RECORDS})),
        ("p.json", json.dumps(dict(EXPECTED))),
        ("p.json", json.dumps({id: {"prompt": prompt} for id, prompt in EXPECTED})),
        ("p.json", json.dumps([{"image_id": int(id), "caption": prompt} for id, prompt in EXPECTED])),
        ("p.jsonl", "\r\n\r\n".join(map(json.dumps, RECORDS))),
        ("p.json", json.dumps({"images": [{"filename": f"{i}.jpg", "sentences": [{"raw": p}]} for i, p in EXPECTED]})),
        (
            "p.json",
            json.dumps(
                {
                    "images": [{"id": int(id), "file_name": f"{id}.jpg"} for id, _ in EXPECTED],
                    "annotations": [
                        {"image_id": int(i), "caption": c} for i, p in EXPECTED for c in (f" {p}\n", "2nd")
                    ],
                }
            ),
        ),
    ],
    ids=range(16),
)
def test_every_spelling_gives_the_same_prompts(tmp_path, name, content):
    assert [(sample.id, sample.prompt) for sample in read(tmp_path, name, content).samples] == EXPECTED


def test_plain_text_is_one_prompt_a_line_whatever_it_holds(tmp_path):
    prompts = read(tmp_path, "p.txt", '\ufeffa, "b\r\n\r\n # c\u2028d \r\n')
    assert [(s.id, s.prompt) for s in prompts.samples] == [("00000", 'a, "b'), ("00001", "# c\u2028d")]
    assert not prompts.has_ids


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.csv", CLEAN.encode("cp1252", "replace"), "not UTF-8 text .line 2"),
        ("p.csv", "prompt\na cat, asleep\n", "line 2 has more cells"),
        ("p.csv", 'id,prompt\n1,"a cat\n2,a dog\n', "unclosed quote"),
        ("p.csv", "a cat\na dog\n", "no row names a column"),
        ("p.csv", "id,prompt\n1,a\n1,b\n", "more than once: 1"),
        ("p.csv", "id,prompt\n1,a\n,b\n", "lack an id"),
        ("p.csv", "prompt,Prompt\na,b\n", "appears twice"),
        ("p.json", '{"1": "a", "1": "b"}', "appears twice"),
        ("p.json", '[{"id": 1}]', "no prompt"),
        ("p.json", '["\\ud800"]', "surrogate"),
        ("p.json", "[" * 100_000, "recursion"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2"),
        ("p.txt", "\n \n", "no prompts"),
        ("p.xlsx", "PK", "workbook"),
    ],
    ids=range(14),
)
def test_what_is_ambiguous_or_broken_names_its_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


def test_empty_prompts_are_refused_by_id(tmp_path):
    with pytest.raises(InputError, match=": b\\."):
        check_prompts(read(tmp_path, "p.csv", "id,prompt\na,x\nb, \n").samples)


texts = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from(',;\t"\n'), min_size=1).map(str.strip)


@given(
    st.lists(texts.filter(bool), min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"])
)
def test_whatever_a_spreadsheet_writes_comes_back(tmp_path_factory, prompts, delimiter, encoding):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    found = read(tmp_path_factory.getbasetemp(), "p.csv", text.getvalue().encode(encoding))
    assert [sample.prompt for sample in found.samples] == prompts


def test_the_public_coco_captions(shared_files):
    samples = read_prompts(shared_files / "coco" / "captions_val2017.json").samples
    assert len(samples) == 79
    assert all(len(sample.id) == 12 and sample.prompt == sample.prompt.strip() != "" for sample in samples)


def test_the_built_in_prompts_are_distinct_and_in_even_categories():
    samples = read_prompts(MANIFESTS / "builtin_prompts.tsv").samples
    assert len({sample.prompt for sample in samples}) == 240
    assert len({sample.category for sample in balanced(samples, 12)}) == 12


def attached(folder, ids, source):
    return [
        s.prompt for s in with_prompts(ImageSet(folder, list(map(Sample, ids))), source and folder / source).samples
    ]


def test_prompts_without_ids_follow_the_images_in_natural_order(tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\nten\n")
    assert attached(tmp_path, ["x1", "x10", "x2"], "p.txt") == ["one", "ten", "two"]
    with pytest.raises(InputError, match="2 images and 3 prompts"):
        attached(tmp_path, ["x1", "x2"], "p.txt")


@pytest.mark.parametrize(
    "ids", [["2", "1"], ["a/2", "b/1"], ["0002", "0001"], ["COCO_val2014_000002", "COCO_val2014_000001"]]
)
def test_ids_match_through_folders_and_leading_zeros(tmp_path, ids):
    (tmp_path / "p.csv").write_text("id,prompt\n1,one\n2,two\n3,three\n")
    assert attached(tmp_path, ids, "p.csv") == ["two", "one"]


@pytest.mark.parametrize("ids", [["0", "1"], ["a/1", "b/1"]])
def test_an_image_without_a_prompt_of_its_own_is_named(tmp_path, ids):
    (tmp_path / "p.csv").write_text("id,prompt\n1,one\n2,two\n")
    with pytest.raises(InputError, match=f"no prompt for: {ids[0]}"):
        attached(tmp_path, ids, "p.csv")


def test_a_text_file_beside_each_image(tmp_path):
    (tmp_path / "a.txt").write_bytes("one\r\n".encode("utf-8-sig"))
    assert attached(tmp_path, ["a"], None) == ["one"]
    with pytest.raises(InputError, match="no prompt: b"):
        attached(tmp_path, ["a", "b"], None)


@given(
    st.sets(
        st.text(min_size=1)
        | st.sampled_from(["a", "A", "..", "../x", "/", ".a", "%2Ea", "a/b", "a.png/b", "a//b", "猫" * 99])
    )
)
def test_any_id_becomes_one_safe_and_distinct_file_name(ids):
    stems = file_stems(list(ids))
    assert len({stem.lower() for stem in stems}) == len(ids)
    assert all(part[:1] not in ("", ".") and len(part.encode()) < 200 for stem in stems for part in stem.split("/"))


def test_noise_belongs_to_the_seed_and_the_id():
    def seeds(ids, seed=0, repeats=1):
        return [sample.seed for sample in with_seeds(list(map(Sample, ids)), seed, repeats, "png")]

    assert seeds("ab") == seeds("ba")[::-1]
    assert seeds("a", repeats=2) == seeds("a") + seeds("a", seed=1)
    assert len({*seeds("abc"), *seeds("abc", seed=1)}) == 6


@pytest.mark.parametrize(
    ("name", "text"),
    [("p.csv", "prompt\na fox\na cat"), ("p.txt", "a fox\na cat"), ("p.json", '["a fox", "a cat"]')],
)
def test_a_code_fence_around_a_pasted_list_is_no_prompt(tmp_path, name, text):
    (tmp_path / name).write_text(f"```{name[2:]}\n{text}\n```\n")
    assert [sample.prompt for sample in read_prompts(tmp_path / name).samples] == ["a fox", "a cat"]


def test_a_prompt_that_holds_a_columns_name_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "p.csv").write_text("prompt\na fox\na poster, text, 4k\na cat, asleep, 8k\n")
    with pytest.raises(InputError, match="line 3 has more cells than the header"):
        read_prompts(tmp_path / "p.csv")
