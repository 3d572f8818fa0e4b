"""Corpora as people save them."""

import csv
import gzip
import io
import json
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mistudio_mcp.assets.corpora import reader as corpus
from mistudio_mcp.assets.corpora.reader import CorpusReader
from mistudio_mcp.assets.corpora.segments import segment
from mistudio_mcp.errors import Refusal

TEXTS = ['"Call me," he said; then left.', "Καλημέρα, 世界.", "One more; and then, the last."]


def read(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.strip() for row in CorpusReader(**options).read(path) if row.strip()]


def table(delimiter=",", header=("id", "text"), texts=TEXTS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(texts)])
    return out.getvalue()


def lines(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n"


FILES = {
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "plain.tsv": table("\t"),
    "unquoted.tsv": "id\ttext\n" + "".join(f"1\t{text}\n" for text in TEXTS),
    "case.CSV": table(header=("ID", " Text ")),
    "title.csv": "My corpus, 2026\n\n" + table(),
    "empty-rows.csv": table().replace("\n", "\n,\n\n"),
    "plain.jsonl": lines({"text": text, "source": "x"} for text in TEXTS),
    "strings.jsonl": lines(TEXTS),
    "gaps.jsonl": lines([{"id": 1}, {"Text": TEXTS[0]}, {}, None, {"text": None}, {"TEXT": TEXTS[1]}])
    + "\n"
    + lines([{"text": TEXTS[2]}]),
    "chat.jsonl": lines({"messages": [{"role": "user", "content": [{"type": "text", "text": t}]}]} for t in TEXTS),
    "array.json": json.dumps([{"content": text} for text in TEXTS], indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}),
    "among-keys.json": json.dumps(
        {"name": "c", "tags": ["a"], "authors": [{"x": 1}], "rows": [{"text": t} for t in TEXTS]}
    ),
    "columns.json": json.dumps({"name": "c", "tags": ["a"], "id": [1, 2, 3], "text": TEXTS}),
    "from-value.jsonl": lines({"conversations": [{"from": "human", "value": text}]} for text in TEXTS),
    "lists.jsonl": lines({"id": 1, "text": [text]} for text in TEXTS),
    "words.jsonl": lines({"text": text.split()} for text in TEXTS),
    "lines.json": lines({"text": text} for text in TEXTS),
    "lines.txt": "\n".join(TEXTS),
    "stray-blank.txt": f"{TEXTS[0]}\n\n{TEXTS[1]}\n{TEXTS[2]}\n\n",
    "paragraphs.md": "\n\n".join(TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_documents_however_it_was_saved(tmp_path, name):
    content = FILES[name]
    assert read(tmp_path / name, content) == TEXTS
    assert read(tmp_path / name, "\ufeff" + content.replace("\n", "\r\n")) == TEXTS
    assert read(tmp_path / f"{name}.gz", gzip.compress(content.encode())) == TEXTS
    frames = (pa.compress(part.encode(), "zstd", asbytes=True) for part in (content[:9], content[9:]))
    assert read(tmp_path / f"{name}.ZST", b"".join(frames)) == TEXTS


@given(st.lists(st.text('ab ,;"\n\té', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, texts, delimiter):
    assert read(tmp_path_factory.mktemp("table") / "a.csv", table(delimiter, texts=texts)) == texts


def test_turns_are_paragraphs_of_one_document(tmp_path):
    assert read(tmp_path / "a.jsonl", lines([{"turns": TEXTS}] * 2), text_column="turns") == ["\n\n".join(TEXTS)] * 2
    chat = {"id": 1, "messages": [{"role": "user", "content": text} for text in TEXTS]}
    assert read(tmp_path / "one.json", json.dumps(chat)) == ["\n\n".join(TEXTS)]


def test_parquet(tmp_path):
    pq.write_table(pa.table({"id": [1, 2, 3, 4], "Body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert list(CorpusReader().read(tmp_path / "a.parquet")) == [*TEXTS, ""]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table(header=("question", "answer")), "question, answer.*text_column"),
        ("a.csv", "id,kind,review\n1,image,Good\n2,text,Bad\n3,video,Dull\n", "text_column"),
        ("a.csv", 'id,review\n1,"Plot; text; pictures"\n2,Dull\n', "text_column"),
        ("a.csv", "id,text\n1,one, two\n", "Row 1 .* 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,lost\n', "cannot be read"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 3"),
        ("a.tsv", '\nid\ttext\n1\tone\n2\t"Wait\n3\tthree\n4\tand so on"\n', "quote .* line 4 .* closed on line 6"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several keys: `train`, `test`"),
        ("a.txt.zst", pa.compress(b"cut short" * 99, "zstd", asbytes=True)[:-4], "cannot be read"),
        ("a.jsonl", '{"text": 5}\n', "Row 1 .* not text"),
        ("a.txt", "café".encode("cp1252"), "UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "UTF-8"),
        ("a.txt.gz", gzip.compress(b"cut short", mtime=0)[:-6], "cannot be read"),
        ("a.parquet", b"not parquet", "cannot be read"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_reason(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path / name, content)


def test_text_column_settles_an_ambiguous_table(tmp_path):
    assert read(tmp_path / "a.csv", table(header=("question", "Long Answer")), text_column="long_answer") == TEXTS


def test_an_archive_is_held_to_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_FILE_BYTES", 1000)
    with pytest.raises(Refusal, match="more than"):
        read(tmp_path / "a.txt.gz", gzip.compress(b"a" * 5000))


PARAGRAPHS = [
    f"Paragraph {n} begins here. " + "It goes on about the whale and the sea for a while. " * 4 + "End."
    for n in range(90)
]


def test_wrapped_lines_are_joined_into_paragraphs():
    assert segment("\n\n".join(textwrap.fill(text, 72) for text in PARAGRAPHS), "auto")[0] == PARAGRAPHS


def test_titles_without_full_stops_stay_one_a_line():
    titles = [f"Headline number {n} of the day" for n in range(30)]
    assert segment("\n".join(titles), "auto")[0] == titles
    assert segment("\n".join(titles), "file")[0] == ["\n".join(titles)]


def test_a_book_in_one_line_is_divided_at_sentences_and_nothing_is_lost():
    book = " ".join(PARAGRAPHS)
    passages, note = segment(book, "auto")
    assert "".join(passages) == book
    assert all(len(passage) <= 500 and passage.strip().endswith(".") for passage in passages)
    assert "divided" in note
