"""File readers: compression, encodings, CSV dialects, pandas output, and errors that name the cause."""

import bz2
import gzip
import io
import json
import lzma
import time
import zipfile

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from dscompat import DataError
from dscompat.data.formats.rows import Row
from dscompat.data.io import json_reader, limits
from dscompat.data.io.sources import DatasetSource

ROWS = [{"prompt": "café, ok", "completion": "a"}, {"prompt": "q", "completion": 'say "b"'}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.fixture
def record_reader(tmp_path):
    def read_records(name, data=None, **options):
        if data is not None:
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [record for _, record in DatasetSource(tmp_path / name, **options).iter_records()]

    return read_records


def build_zip(*names):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for name in names:
            file.writestr(name, LINES)
    return archive.getvalue()


COMPRESSED = {
    "a.jsonl.gz": gzip.compress(LINES),
    "misnamed.jsonl": gzip.compress(LINES),
    "unpacked.jsonl.gz": LINES,
    "a.json.bz2": bz2.compress(json.dumps(ROWS).encode("utf-16")),
    "a.csv.xz": lzma.compress(pandas.DataFrame(ROWS).to_csv(index=False).encode()),
    "a.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "a.jsonl.lz4": pyarrow.compress(LINES, "lz4", asbytes=True),
    "a.jsonl.zip": build_zip("a.jsonl"),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_file_is_read(name, record_reader):
    assert record_reader(name, COMPRESSED[name]) == ROWS


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_pandas_json_orients_are_read(orient, indent, record_reader):
    options = {"index": False} if orient == "table" else {}
    assert record_reader("a.json", pandas.DataFrame(ROWS).to_json(orient=orient, indent=indent, **options)) == ROWS


def test_json_object_of_columns_is_read(record_reader):
    assert record_reader("a.json", json.dumps(pandas.DataFrame(ROWS).to_dict("list"))) == ROWS


def test_json_array_is_read_in_blocks(record_reader, monkeypatch):
    monkeypatch.setattr(json_reader, "_BLOCK", 7)
    rows = [row | {"n": -1.5e-7, "flag": False} for row in ROWS * 3]
    assert record_reader("a.json", json.dumps(rows, indent=1)) == rows
    with pytest.raises(DataError, match="line 3, column 19: not valid JSON"):
        record_reader("a.json", '[\n{"prompt": "a b c d e f"},\n  {"prompt": "b"} {"prompt": "c"}]')


def test_nested_rows_survive_arrow_and_pandas(record_reader, tmp_path):
    def make_conversation(**arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
        return [{"role": "user", "content": "q"}], [{"role": "assistant", "content": "", "tool_calls": calls}]

    expected = [make_conversation(city="Oslo"), make_conversation(days=["a", "b"], zone="x")]
    table = pyarrow.Table.from_pylist([{"messages": prompt + answer} for prompt, answer in expected])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert [Row(record).get_prompt_and_answer() for record in record_reader("a.parquet")] == expected
    in_memory = DatasetSource(datasets.Dataset(table))
    assert [Row(record).get_prompt_and_answer() for _, record in in_memory.iter_records()] == expected

    # pandas converts Arrow lists to NumPy arrays, whose repr has no commas.
    csv_text = table.slice(1).to_pandas().to_csv().replace("'city': None, ", "")
    assert [Row(record).get_prompt_and_answer() for record in record_reader("a.csv", csv_text)] == expected[1:]


def test_txt_file_format_is_detected(record_reader):
    assert record_reader("a.txt", "one, two\r\n\r\n  three \n") == [{"text": "one, two"}, {"text": "  three"}]
    assert record_reader("excel.txt", "prompt\tcompletion\nq\ta\n".encode("utf-16")) == [
        {"prompt": "q", "completion": "a"}
    ]
    assert record_reader("commas.txt", "prompt,completion\nq,a\n") == [{"prompt": "q", "completion": "a"}]
    assert record_reader("prose.txt", "Input, output, and more\n") == [{"text": "Input, output, and more"}]
    assert record_reader("json.txt", LINES) == ROWS


def test_bare_conversations_are_read_as_messages(record_reader):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    expected = [{"messages": turns}] * 2
    assert record_reader("a.jsonl", f"{json.dumps(turns)}\n" * 2) == expected
    assert record_reader("a.json", json.dumps([turns, turns])) == expected


def test_pandas_feather_file_is_read(record_reader, tmp_path):
    pandas.DataFrame(ROWS).to_feather(tmp_path / "a.arrow")
    assert record_reader("a.arrow") == ROWS


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café 5 €"), ("gbk", "今天天气怎么样")])
def test_excel_encodings_are_read(encoding, text, record_reader):
    table = f"prompt\n{text}\n"
    assert record_reader("a.csv", table.encode(encoding), encoding=encoding) == [{"prompt": text}]
    assert record_reader("a.csv", table.encode("utf-8-sig"), encoding=encoding) == [{"prompt": text}]
    assert record_reader("a.json", f'{{"prompt": "{text}"}}', encoding=encoding) == [{"prompt": text}]
    with pytest.raises(DataError, match=r"line 2: the text is not UTF-8.*dataset_encoding"):
        record_reader("a.csv", table.encode(encoding))


@pytest.mark.parametrize(
    ("name", "lines", "cells"),
    [
        ("a.tsv", ['"Hi\ta', "q\tb", 'bye"\tc'], [['"Hi', "a"], ["q", "b"], ['bye"', "c"]]),
        ("a.tsv", ['q\t"a', 'r\tb"'], [["q", '"a'], ["r", 'b"']]),
        ("a.tsv", ['"Hi" she said\t"a"'], [['"Hi" she said', '"a"']]),
        ("a.tsv", ['"a ""b"""\t"if x:', '\tpass"'], [['a "b"', "if x:\n\tpass"]]),
        ("a.csv", [" q , a ", '" q ",b'], [["q", "a"], [" q ", "b"]]),
        ("a.csv", ["The sky is, blue", "Answer: ,4"], [["The sky is", " blue"], ["Answer: ", "4"]]),
    ],
)
def test_csv_quotes_and_spaces_are_parsed(name, lines, cells, record_reader):
    header = "prompt\tcompletion" if name.endswith("tsv") else "prompt,completion"
    assert [list(record.values()) for record in record_reader(name, "\n".join([header, *lines]))] == cells


def test_cells_are_stripped_if_header_is_padded(record_reader):
    assert record_reader("a.csv", "prompt , completion\nq , a\n") == [{"prompt": "q", "completion": "a"}]


INVALID_FILES = {
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-12], "corrupt or truncated gzip"),
    "cut.jsonl.zst": (pyarrow.compress(LINES, "zstd", asbytes=True)[:-12], "corrupt or truncated zstd"),
    "two.jsonl.zip": (build_zip("a.jsonl", "b.jsonl"), "ZIP archive of 2 files"),
    "workbook.csv": (build_zip("[Content_Types].xml", "xl/a.xml"), "Excel workbook"),
    "a.xlsx": ("", "Save it as 'CSV UTF-8'"),
    "parquet.json": ("PAR1", "is a Parquet file"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows"),
    "swallowing.tsv": ('prompt\tcompletion\nq\t"a\nr\tb"\nshort\n', 'line 2: a cell opens with "'),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_cause(name, record_reader):
    data, expected = INVALID_FILES[name]
    with pytest.raises(DataError) as exc_info:
        record_reader(name, data)
    assert expected in str(exc_info.value)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.json.gz", b'[{"text": "', b"a"), ("a.jsonl.gz", b"", b"\n"), ("a.csv.gz", b"text\n", b"a\n")],
)
def test_decompression_bomb_is_rejected_quickly(name, start, filler, record_reader):
    compressed_gigabyte = gzip.compress(start) + gzip.compress(filler * (2**20 // len(filler))) * 1000
    start_time = time.process_time()
    with pytest.raises(DataError, match="decompresses to more than 200 times its size"):
        record_reader(name, compressed_gigabyte)
    assert time.process_time() - start_time < 5


def test_size_limits_apply_to_every_format(record_reader, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "MAX_BLANK_LINES", 10)
    monkeypatch.setattr(json_reader, "_BLOCK", 100)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 5000]}), tmp_path / "a.parquet")
    files = {"a.parquet": None, "a.json": '[{"text": "' + "a" * 5000, "a.csv": 'text\n"' + "a\n" * 5000}
    for name, data in files.items():
        with pytest.raises(DataError, match="the row has more than 1,000 characters"):
            record_reader(name, data)
    with pytest.raises(DataError, match="more than 10 blank lines"):
        record_reader("a.txt", "a" + "\n" * 20)
