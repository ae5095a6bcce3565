import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import every_size
from helpers import encode, ok
from PIL import Image
from server_helpers import behind_prefix

import rlle
from rlle.inference.explanation import Explanation
from rlle.server.pages import PART_SENTENCES

DROP = """
const files = new DataTransfer();
files.items.add(new File([Uint8Array.from(atob(arguments[1]), (letter) => letter.charCodeAt(0))], arguments[0]));
const drop = new Event("drop", { bubbles: true, cancelable: true });
drop.dataTransfer = files;
return !document.body.dispatchEvent(drop);
"""


def choose(page, *paths):
    before = len(page.all("article"))
    page.find("#files").send_keys("\n".join(str(Path(path).resolve()) for path in paths))
    page.wait(lambda: len(page.all("article[data-verdict]")) == before + len(paths))


@every_size
def test_chosen_images_get_their_verdicts_and_reasons(page, serve, model, files, size):
    broken = Path("<img src=x onerror=alert(1)>" + "long" * 30 + ".png")
    broken.write_text("Not an image.")
    with serve(keep="inbox") as client:
        familiar, strange = client.form([files[0], files[-1]], params={"explain": "true"}).json()
        page.open(client.url, size)
        choose(page, files[0], files[-1], broken)
        assert page.texts(".verdict") == ["ok", "unknown", "error"]
        assert page.texts(".name") == [files[0].name, files[-1].name, broken.name]
        assert page.texts(".label")[0].startswith("blue, ")
        assert page.texts(".meaning")[2] == "Not an image in a supported format."
        reason = PART_SENTENCES[strange["explanation"]["parts"][0]["name"]]
        assert page.texts("[data-verdict=unknown] li")[0] == f"{reason} More so than 100% of familiar images."
        (usual,) = page.texts("[data-verdict=ok] li")
        assert usual.startswith(f"Stranger than {int(100 * (1 - familiar['p_value']) + 1e-9)}% of familiar")
        assert page.texts("output")[0].split() == ["1", "ok,", "1", "unknown,", "1", "error"]
        assert page.texts("#model") == [f"Model {rlle.info(model)['id']} knows blue, green, red."]
        page.wait(lambda: "It saves unknown images (1 of" in page.find("#storage").text)
        assert page.cut_off() == page.faint_text() == page.small_controls() == []
        page.find("#clear").click()
        assert not page.all("article")


def test_a_heat_map_lies_over_its_part_of_a_dropped_picture(page, serve, monkeypatch):
    heat = np.zeros((4, 4), np.float32)
    heat[:2, 2:] = 1
    to_dict = Explanation.to_dict
    monkeypatch.setattr(Explanation, "to_dict", lambda self: to_dict(Explanation(self.parts, heat)))
    Image.new("RGB", (300, 100), "white").save("wide.png")

    def corners():
        picture = Image.open(io.BytesIO(page.find("article img").screenshot_as_png)).convert("RGB")
        assert picture.width / picture.height == pytest.approx(3, abs=0.1)
        small = np.asarray(picture.resize((8, 8), Image.Resampling.BOX)).astype(int)[1::5, 1::5]
        return (small[..., 0] - small[..., 1] > 100).tolist()

    with serve() as client:
        page.open(client.url)
        assert page.js(DROP, "wide.png", base64.b64encode(Path("wide.png").read_bytes()).decode())
        page.wait(lambda: page.js("return document.querySelector('[data-verdict] img')?.naturalWidth"))
        assert corners() == [[False, True], [False, False]]
        page.find("figcaption label").click()
        assert corners() == [[False, False], [False, False]]


def test_a_model_of_one_class_gives_heat_maps_and_no_labels(page, serve, task, files):
    shutil.copytree(task.train / "blue", "photos/good")
    ok("finetune", *task.backbone, "--data", "photos")
    Image.new("1", (200_000, 3)).save("strip.png")
    with serve(model="rlle.safetensors") as client:
        for row in client.form([files[-1], Path("strip.png")], params={"explain": "true"}).json():
            heat = np.array(row["explanation"]["heat"])
            assert 1 < heat.size < 100_000
            assert 0 <= heat.min() <= heat.max() <= 1
        page.open(client.url)
        choose(page, files[0], files[-1])
        assert page.texts(".meaning") == ["It looks like the training images.", "It is unlike the training images."]
        assert page.texts(".label") == ["", ""]
        assert [canvas.is_displayed() for canvas in page.all("canvas")] == [True, True]


def test_the_page_follows_a_new_model_and_explains_failures(page, serve, task, other_model, files, monkeypatch):
    monkeypatch.setattr("rlle.server.reloading.PATIENCE_SECONDS", 60)
    Path("large.png").write_bytes(bytes(2 << 20))
    ok("attach", *task.backbone, "-o", "live.safetensors")
    first = rlle.info("live.safetensors")["id"]
    with serve(model="live.safetensors", reload=True, max_body=1) as client:
        page.open(client.url)
        choose(page, files[0])
        assert page.texts(".verdict")[0] == "no verdict"
        shutil.copy(other_model, "live.safetensors")
        choose(page, files[0], "large.png")
        assert "knows other blue" in page.find("#model").text
        old, new = page.texts(".author")[2], page.texts(".author")[0]
        assert (old, new) == (f"Model {first}, which no longer answers", f"Model {rlle.info(other_model)['id']}")
        assert page.texts(".meaning")[1] == "The file is over the server's limit of 1 MiB."
    choose(page, files[0])
    assert "does not answer" in page.texts(".meaning")[0]


def test_the_page_says_by_itself_that_a_model_was_refused_and_that_the_folder_is_full(page, serve, model, files):
    shutil.copy(model, "live.safetensors")
    with serve(model="live.safetensors", reload=True, keep="inbox", keep_limit=1) as client:
        page.open(client.url)
        page.wait(lambda: "It saves unknown images (0 of at most 1)" in page.find("#storage").text)
        client.form(files[-1:])
        Path("junk").write_text("Not a model.")
        Path("junk").replace("live.safetensors")
        page.wait(lambda: "The earlier model still answers" in page.find("#notice").text)
        assert "--keep-limit" in page.find("#notice").text
        assert "can't save unknown images now (1 of at most 1)" in page.find("#storage").text


def test_each_page_of_a_tiff_gets_a_card_with_its_picture(page, serve, files):
    first, *others = (Image.open(files[at]) for at in (0, 12, 24))
    first.save("scan.tif", save_all=True, append_images=others)
    with serve() as client:
        page.open(client.url)
        page.find("#files").send_keys(str(Path("scan.tif").resolve()))
        page.wait(lambda: page.all("article[data-verdict]"))
        assert page.texts(".name") == [f"scan.tif, page {number} of 3" for number in (1, 2, 3)]
        shown = [Image.open(io.BytesIO(image.screenshot_as_png)).convert("RGB") for image in page.all("article img")]
        assert [np.mean(picture, (0, 1)).argmax() for picture in shown] == [2, 1, 0]


def test_a_row_can_have_the_whole_picture_at_the_models_bit_depth(serve):
    ramp = np.linspace(0, 4095, 90).astype(np.uint16)[None].repeat(30, 0)
    files = [("files", ("deep.png", encode(Image.fromarray(ramp)))), ("files", ("junk.png", b"junk"))]
    with serve(bit_depth=12) as client:
        deep, junk = client.post(files=files, params={"picture": "true"}).json()
        assert "picture" not in client.post(files=files).json()[0]
        assert client.post(files=files, params={"picture": "maybe"}).status_code == 400
    assert junk["picture"] is None
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(deep["picture"].partition(",")[2]))))
    assert picture.shape == (107, 320, 3)
    assert picture[50, [0, 160, -1], 0].tolist() == pytest.approx([0, 128, 255], abs=6)


def test_a_request_that_hangs_ends_in_an_error_and_frees_its_turn(page, serve, files, backbone):
    with serve() as client:
        page.open(client.url)
        page.js("window.patient = AbortSignal.timeout; AbortSignal.timeout = () => patient.call(AbortSignal, 200)")
        backbone.free.clear()
        try:
            choose(page, *files[:5])
        finally:
            backbone.free.set()
        assert set(page.texts(".meaning")) == {"The server did not answer within 90 seconds. Try again."}
        page.js("AbortSignal.timeout = patient")
        choose(page, files[0])
        assert page.texts(".verdict")[0] == "ok"


@pytest.mark.parametrize("ending", ["", "/"])
def test_the_page_works_behind_a_path_prefix(page, serve, files, ending):
    with serve() as client, behind_prefix(client, "/models/colours") as address:
        page.open(address + ending)
        choose(page, files[0])
        assert page.texts(".verdict") == ["ok"]
        links = [link.get_attribute("href") for link in page.all("nav a")]
        assert links == [f"{address}/{route}" for route in ("docs", "info", "metrics")]


@pytest.mark.slow
def test_the_api_page_scores_an_image_behind_a_path_prefix(page, serve, files):
    with serve() as client, behind_prefix(client, "/models/colours") as address:
        page.open(f"{address}/docs")
        for button in (".opblock-post .opblock-summary-control", ".try-out__btn"):
            page.wait(lambda button=button: page.all(button))[0].click()
        page.wait(lambda: page.all("input[type=file]"))[0].send_keys(str(files[0]))
        page.find(".execute").click()
        page.wait(lambda: '"blue"' in "".join(page.texts(".live-responses-table")))
