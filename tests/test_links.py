"""A link may carry the name and the neighbours, as in git-annex or a hub's cache, or what it points to may."""

import shutil

import pytest
import timm
from safetensors.torch import save_file

from beit_adapt import load_model
from beit_adapt.models.folder import weights_digest
from beit_adapt.reports.record import read_records
from openset_eval.folders import read_folder
from openset_eval.lists import read_list
from tests.support import cli, noise, refusal, results, save, settings_for
from uda_seg.class_file import nearby_class_file
from uda_seg.layouts import LabelledSplit


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


@pytest.fixture(params=["into_a_store", "from_elsewhere"])
def linked(request, tmp_path):
    """Gives a link by which to name a file or folder."""

    def make(path):
        if request.param == "from_elsewhere":
            return link(tmp_path / "elsewhere/latest", path)
        (tmp_path / "store").mkdir()
        return link(path, path.rename(tmp_path / "store/0f3a"))

    return make


def as_given(path):
    return settings_for("inspect", path).data


def test_imagenet_o_is_known_by_either_name(linked, tmp_path):
    save(noise(4, 4), tmp_path / "imagenet-o/cat/a.png")
    assert read_folder(as_given(linked(tmp_path / "imagenet-o")), ["cat", "dog"], None).labels.tolist() == [2]


def test_a_list_finds_its_images(linked, tmp_path):
    image = save(noise(4, 4), tmp_path / "cat/a.png")
    (tmp_path / "list.txt").write_text("./cat/a.png 0")
    assert read_list(as_given(linked(tmp_path / "list.txt")), None).file(0) == image


def test_a_checkpoint_keeps_its_format_and_its_corrections(linked, tmp_path):
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=2)
    save_file(vit.state_dict(), tmp_path / "vit.safetensors")
    (tmp_path / "vit.safetensors.json").write_text('{"mean": [0.1, 0.2, 0.3]}')
    model = load_model(settings_for("export", linked(tmp_path / "vit.safetensors"), "--out", tmp_path).model)
    assert model.config.mean == pytest.approx((0.1, 0.2, 0.3))


def test_a_model_folders_weights_name_it(linked, classifier, tmp_path):
    weights = shutil.copytree(classifier / "model", tmp_path / "model") / "model.safetensors"
    assert weights_digest(load_model(str(as_given(linked(weights))))) == weights_digest(load_model(str(classifier)))


def test_a_scored_set_has_the_class_file_beside_it(linked, segmenter, world, tmp_path):
    val = shutil.copytree(world / "scenes/dusk_val", tmp_path / "project/val")
    names = load_model(str(segmenter)).class_names
    (tmp_path / "project/classes.txt").write_text("\n".join(reversed(names)))
    cli("evaluate", segmenter, linked(val), "--out", tmp_path / "scores")
    assert results(tmp_path / "scores")["confusion"] == results(segmenter)["confusion"][::-1]


def test_the_class_file_beside_a_links_target_comes_first(tmp_path):
    save(noise(4, 4), tmp_path / "night/val/images/a.png")
    save(noise(4, 4), tmp_path / "night/val/labels/a.png")
    for folder in (tmp_path, tmp_path / "night"):
        (folder / "classes.txt").touch()
    val = LabelledSplit(as_given(link(tmp_path / "val", tmp_path / "night/val")), "val")
    assert (nearby_class_file(val), val.title) == (tmp_path / "night/classes.txt", str(tmp_path / "night/val"))


def test_a_run_and_a_link_to_it_are_compared_as_one(segmenter, tmp_path):
    assert len(read_records([segmenter, link(tmp_path / "latest", segmenter)])) == 1


def test_outputs_stay_out_of_linked_data(segmenter, tmp_path):
    save(noise(8, 8), tmp_path / "night/a.png")
    night = link(tmp_path / "elsewhere/latest", tmp_path / "night")
    assert "would mix with the images" in refusal("predict", segmenter, night, "--out", night / "masks")
    assert "would join the data" in refusal("inspect", night, "--out", night / "look")


def test_a_mask_is_named_after_the_link(segmenter, tmp_path):
    image = link(tmp_path / "night/street.png", save(noise(8, 8), tmp_path / "store/0f3a.png"))
    cli("predict", segmenter, image, "--overlays false --out", tmp_path / "masks")
    assert [path.name for path in (tmp_path / "masks").iterdir()] == ["street.png"]


def test_a_run_goes_by_what_a_link_points_to(trainers, world, without_reports, tmp_path, capsys):
    command = trainers["uda"], "--train.steps 1 --out", tmp_path / "run"
    cli(*command)
    cli(*command, "--target", link(tmp_path / "night", world / "scenes/dusk"))
    assert "has taken all its steps" in capsys.readouterr().out
    (tmp_path / "night").unlink()
    moved = link(tmp_path / "night", shutil.copytree(world / "scenes/dusk", tmp_path / "other"))
    assert "other settings" in refusal(*command, "--target", moved)
