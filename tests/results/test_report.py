import base64
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

from keepbest.evaluation.previews import previews
from keepbest.results import charts
from keepbest.store.curves import Point


@pytest.mark.parametrize(
    ("name", "shown"),
    [("Images", '<img src="data:image/png'), ("Rows", "&lt;b&gt;Köln&lt;/b&gt;"), ("Texts", "&lt;script&gt;alert(")],
)
def test_the_worst_examples_are_shown_as_they_are_and_stay_text(project, name, shown):
    project.train(recipe=f"served.py:{name}", epochs=1)
    report = project.evaluate(workers=2, show_examples=True).report_file.read().decode()
    assert shown in report and "<script" not in report and "<b>Köln" not in report


def test_the_picture_is_of_the_example_in_its_row_also_from_a_stream(project):
    (project.folder / "stream.py").write_text(
        "import served\nclass Stream(served.Images):\n"
        "    def dataset(self, split): return (Rows if split == 'test' else list)(super().dataset(split))\n"
        "class Rows:\n    def __init__(self, rows): self.rows = rows\n    def __iter__(self): return iter(self.rows)\n"
    )
    project.train(recipe="stream.py:Stream", epochs=1)
    pictures = re.findall(
        r'base64,([^"]+)" alt="example (\d+)"',
        project.evaluate(workers=2, show_examples=True).report_file.read().decode(),
    )
    assert len(pictures) == 10
    for data, number in pictures:
        expected = np.random.RandomState(int(number)).rand(3, 8, 8).transpose(1, 2, 0)
        assert np.abs(np.array(Image.open(io.BytesIO(base64.b64decode(data)))) / 255 - expected).max() < 0.05


def test_tokens_are_decoded_and_long_values_cut():
    class Tokenizer:
        def decode(self, ids, skip_special_tokens):
            return " ".join(map(chr, ids))

    example = {
        "input_ids": torch.tensor([104, 105]),
        "attention_mask": [1, 1],
        "wave": torch.randn(5000),
        "note": "x" * 9999,
    }
    tokens, wave, note = previews(example, Tokenizer())
    assert tokens.text == "h i" and wave.text.endswith("... (5000)") and len(note.text) < 500


def test_names_stay_text_in_charts():
    names = ["train_$\\frac{$ <script>", "_hidden 損失"]
    image = charts.draw_curves({name: [Point(1, 0.5, 0), Point(2, float("inf"), 0)] for name in names}, 1, None)
    assert set(names) <= set(ElementTree.fromstring(base64.b64decode(image.partition(",")[2])).itertext())
