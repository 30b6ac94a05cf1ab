import base64
import io
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
from PIL import Image

from gkd_plus import GKDConfig
from gkd_plus.config.encoders import encoder_of, prepared_rows
from gkd_plus.config.teacher_entries import read_entries
from gkd_plus.data.batching.collator import RowCollator
from gkd_plus.data.prepare import is_prepared
from gkd_plus.vision.pictures import Picture
from gkd_plus.wiring.planning import make_plan
from tests import seeing, tiny
from tests.tiny import chat

IMAGE = seeing.image(0)
TEXT = {"type": "text", "text": "red cat"}


def saved(image=IMAGE, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read(zoo, rows, **options):
    args = GKDConfig("unused", **tiny.QUIET | {"lmbda": 0.0} | options)
    plan = make_plan(args, str(zoo / "idefics3"), read_entries(args, zoo / "idefics3_teacher"), data=(rows, None))
    prepared = prepared_rows(plan, rows, "train")
    assert is_prepared(prepared)
    return RowCollator(encoder_of(plan, True), plan.batches).rows(list(prepared))


def asking(*parts):
    return chat(list(parts), [{"type": "text", "text": "dog"}])


def test_every_spelling_gives_the_same_row(zoo, tmp_path):
    (path := tmp_path / "a b.png").write_bytes(saved())
    uri, exif = f"data:image/png;base64,{base64.b64encode(saved()).decode()}", Image.Exif()
    exif[0x0112] = 6
    plain = {"question": "red cat", "answer": "dog"}
    (expected,) = read(zoo, [plain | {"image": IMAGE}])
    spellings = [
        plain | {"Images": [path]},
        {"messages": asking({"type": "image", "image": saved()}, TEXT)},
        plain | {"images": f'["{path}"]'},
        plain | {"image": {"bytes": saved(), "path": None}},
        plain | {"image": saved(IMAGE.convert("RGBA"))},
        plain | {"image": saved(IMAGE.rotate(90, expand=True), exif=exif)},
        {
            "conversations": [{"from": "human", "value": "<image>red cat"}, {"from": "gpt", "value": "dog"}],
            "image": uri,
        },
        {"messages": asking({"type": "image"}, TEXT), "images": [IMAGE]},
        {"messages": asking({"type": "image", "image": IMAGE}, TEXT)},
        {"messages": asking({"type": "image", "path": str(path)}, TEXT)},
        {"prompt": asking({"type": "image_url", "image_url": {"url": uri}}, TEXT)[:1], "completion": "dog"},
    ]
    found = [each for row in spellings for each in read(zoo, [row])]
    found += read(zoo, [plain | {"image": each} for each in (IMAGE, str(path), saved())])
    found += read(zoo, [plain | {"photo": IMAGE}], dataset_columns={"image": "photo"})
    found += read(zoo, datasets.Dataset.from_list([plain | {"image": IMAGE}]).to_iterable_dataset())
    assert {(*row.input_ids, *row.labels, row.image_key) for row in found} == {
        (*expected.input_ids, *expected.labels, expected.image_key)
    }


def test_images_of_several_turns_keep_their_order_and_only_text_is_cut(zoo):
    images = [seeing.image(1), seeing.image(2)]
    (row,) = read(
        zoo,
        [{"messages": chat("a<image>", "dog", "<image>" + "red cat " * 90, "runs"), "images": images}],
        max_length=400,
    )
    assert [each.open().tobytes() for each in row.images] == [each.tobytes() for each in images]
    (cut,) = read(zoo, [{"question": "red cat " * 90, "answer": "runs", "images": images}], max_length=80)
    words = seeing.tokenizer("idefics3")
    assert len(cut.input_ids) <= 80 and words.decode(cut.input_ids).count("<image>") == words.decode(
        row.input_ids
    ).count("<image>")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"image": "absent.png"}, {}, "the image absent.png is missing"),
        ({"image": saved()[:200]}, {}, "cannot be used"),
        ({"image": b"text"}, {}, "cannot be used"),
        ({"image": 5}, {}, "not an image"),
        ({"image": saved(seeing.image(1, (90, 90)))}, {"max_image_pixels": 8000}, "90 by 90.*`max_image_pixels`"),
        ({"image": saved(), "question": "<image> <image>"}, {}, "1 images in its columns, but 2 placeholders"),
        ({"question": "<image> cat"}, {}, "0 images in its columns, but 1 placeholders"),
        ({"answer": "<image> cat"}, {}, "stands for an image that it lacks"),
        ({"images": [saved()] * 9}, {"max_length": 60}, "there is room for"),
        ({"image": saved(), "question": None, "prompt": "cat"}, {}, "needs a row with turns"),
        ({"messages": chat([TEXT], [{"type": "image"}]), "image": saved()}, {}, "assistant's turn holds an image"),
    ],
)
def test_a_bad_row_is_named(zoo, row, options, message):
    good = {"question": "cat", "answer": "dog"}
    with pytest.raises(ValueError, match=f"row 1 of the train set: .*{message}"):
        read(zoo, [good | {"images": [saved()]}, good | row], **options)


def test_a_damaged_image_in_a_data_sets_own_column_is_named(zoo):
    data = datasets.Dataset.from_list([{"question": "cat", "answer": "dog", "image": x} for x in (saved(), b"text")])
    with pytest.raises(ValueError, match="row 1 of the train set: an image cannot be used"):
        read(zoo, data.cast_column("image", datasets.Image()))


def test_a_url_is_fetched_only_on_request(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    (tmp_path / "a.png").write_bytes(saved())
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        rows = [{"question": "cat", "answer": "dog", "image": f"http://127.0.0.1:{server.server_port}/a.png"}]
        with pytest.raises(ValueError, match="row 0.*`fetch_image_urls: true`"):
            read(zoo, rows)
        assert not asked
        assert read(zoo, rows, fetch_image_urls=True)[0].images[0].open().tobytes() == IMAGE.tobytes()
        assert asked == ["/a.png"]
        server.shutdown()


def test_sixteen_bit_greys_keep_their_range():
    greys = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert np.asarray(Picture(saved(greys)).open())[0, :, 0].tolist() == [0, 128, 255]
