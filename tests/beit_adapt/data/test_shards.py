import io
import json
import os
import pickle
import shutil
from functools import partialmethod

import numpy as np
import pytest
import webdataset
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from beit_adapt.console import Progress
from beit_adapt.data import order as order_module
from beit_adapt.data import tar_index
from beit_adapt.data.addresses import open_images
from beit_adapt.data.image_sets import FolderImages
from beit_adapt.data.order import SampleOrder, are_mixed
from beit_adapt.data.sharding import DRAFTS
from beit_adapt.data.shards import pick_split
from beit_adapt.errors import ImageOutOfReach, UserError
from tests.support import Payload, cli, labelled, noise, png, refusal, save, served, write_tar


def contents(images):
    return [(images.image(index).tobytes(), images.label(index)) for index in range(len(images))]


@pytest.fixture(scope="module")
def shards(world, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards")
    cli("shard", world / "objects/day", "--samples_per_shard 20 --out", out)
    return out


def test_shards_hold_the_folder_shuffled(shards, world):
    packed, folder = open_images(str(shards)), open_images(str(world / "objects/day"))
    assert (packed.shard_lengths, packed.class_names) == ([20, 20, 8], folder.class_names)
    assert sorted(contents(packed)) == sorted(contents(folder))
    assert len({packed.label(index) for index in range(10)}) > 2
    assert "not empty" in refusal("shard", world / "objects/day", "--out", shards)


def test_webdataset_reads_them(shards):
    samples = webdataset.WebDataset([str(path) for path in sorted(shards.glob("*.tar"))], shardshuffle=False)
    theirs = [(Image.open(io.BytesIO(sample["png"])).tobytes(), int(sample["cls"])) for sample in samples]
    assert theirs == contents(open_images(str(shards)))


def folder_of(root, **shades):
    for name, shade in shades.items():
        save(np.full((4, 4), shade, np.uint8), root / f"{name.replace('_', '/')}.png")
    return root


def test_both_splits_are_sharded_under_one_numbering(tmp_path):
    data = folder_of(tmp_path / "data", Train_cat_a=1, Train_dog_a=2, Test_dog_a=3)
    cli("shard", data, "--out", tmp_path / "shards")
    train, val = (open_images(str(tmp_path / "shards"), split) for split in ("train", "validation"))
    assert (len(train), val.class_names, contents(val)) == (2, ("cat", "dog"), [(bytes([3] * 48), 1)])


@pytest.mark.parametrize(("held_out", "named"), [("val_Dog_a", "lacks: Dog"), ("val_a", "lie in none")])
def test_held_out_images_without_a_known_class_are_named(held_out, named, tmp_path, capsys):
    cli("shard", folder_of(tmp_path / "data", train_dog_a=1, **{held_out: 2}), "--out", tmp_path / "shards")
    assert named in capsys.readouterr().out and len(list((tmp_path / "shards").glob("*.tar"))) == 1


def test_shards_made_again_are_the_same_data_only_if_the_images_were(tmp_path):
    def identities(name, **shades):
        cli("shard", folder_of(tmp_path / name, **shades), "--out", out := tmp_path / f"{name}_shards")
        return open_images(str(out)).identity

    first = identities("a", cat_a=1, dog_a=2)
    assert first == identities("b", cat_a=1, dog_a=2)
    assert len({first, identities("c", cat_a=1, dog_a=3), identities("d", cat_a=1, fox_a=2)}) == 3


def test_an_archive_does_not_hide_the_images_beside_it(tmp_path):
    write_tar(folder_of(tmp_path, cat_a=1) / "cat.tar", labelled([1]))
    with pytest.raises(UserError, match="both images and archives"):
        open_images(str(tmp_path))


def test_a_missing_class_number_is_not_filled_by_the_next(tmp_path):
    images = open_images(str(folder_of(tmp_path, **{"0_a": 0, "1_a": 1, "2_a": 2})))
    assert images.label_map(["cat", "dog", "fox"]) == [0, 1, 2]
    with pytest.raises(UserError, match="lacks: 2"):
        images.label_map(["0", "1", "3"])


def test_an_empty_class_folder_is_a_problem(tmp_path, capsys):
    (folder_of(tmp_path / "data", cat_a=1, dog_a=2) / "fox").mkdir()
    cli("inspect", tmp_path / "data", "--out", tmp_path / "out")
    assert "have no image: fox" in capsys.readouterr().out


def test_timms_layout(tmp_path):
    splits = {}
    for split, name, numbers in [("train", "train-0000", [1, 2, 3]), ("validation", "validation-00", [4])]:
        members = {key.replace(".png", ".jpg"): value for key, value in labelled(numbers).items()}
        write_tar(tmp_path / f"imagenet1k-{name}.tar", members | {f"{numbers[0]}.json": b"{}"})
        splits[split] = {
            "num_samples": len(numbers),
            "filenames": [f"imagenet1k-{name}.tar"],
            "shard_lengths": [len(numbers)],
        }
    (tmp_path / "_info.json").write_text(json.dumps({"name": "imagenet1k", "splits": splits}))
    for _ in ("with the list", "without it"):
        train, val = open_images(str(tmp_path)), open_images(str(tmp_path), "validation")
        assert (len(train), len(val), train.class_names[1], len(train.class_names)) == (3, 1, "n01443537", 1000)
        (tmp_path / "_info.json").unlink(missing_ok=True)


@given(
    st.dictionaries(
        st.text("abé _/-", min_size=1, max_size=130).map(lambda key: f"x{key}x"), st.integers(0, 255), min_size=1
    ),
    st.sampled_from(["png", "JPEG", "rgb.jpg"]),
    st.booleans(),
)
def test_index_finds_every_sample(tmp_path_factory, shades, ending, class_first):
    members = {}
    for key, shade in shades.items():
        pair = [(f"{key}.{ending}", png(shade)), (f"{key}.cls", b"%d\n" % shade)]
        members |= dict(pair[::-1] if class_first else pair)
    images = open_images(str(write_tar(tmp_path_factory.mktemp("tar") / "a.tar", members)))
    assert contents(images) == [(bytes([shade]) * 192, shade) for shade in shades.values()]


@pytest.mark.parametrize("kept", [0, 2048, 2048 + 100, 2048 + 540, 4096])
def test_a_cut_tar_is_named_even_at_a_member_boundary(kept, tmp_path):
    path = write_tar(tmp_path / "cut.tar", labelled(range(3)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"cut\.tar is cut short"):
        open_images(str(tmp_path))


def test_shards_are_checked_against_their_list(world, tmp_path):
    cli("shard", world / "objects/day", "--samples_per_shard 30 --out", tmp_path)
    write_tar(tmp_path / "shard-000001.tar", labelled([1]))
    with pytest.raises(UserError, match=r"shard-000001\.tar has \d+ bytes"):
        open_images(str(tmp_path))
    (tmp_path / "shard-000001.tar").unlink()
    with pytest.raises(UserError, match="lacks 1 of the shards"):
        open_images(str(tmp_path))


def test_a_missing_class_stops_only_training_that_needs_it(tmp_path):
    write_tar(tmp_path / "a.tar", labelled(range(3)) | {"9.png": png(9)})
    assert len(open_images(str(tmp_path))) == 4
    assert "Sample 3 of a.tar has none of the set's classes" in refusal(
        "finetune --config tiny --data", tmp_path, "--out", tmp_path / "run"
    )


def test_pickle_members_are_never_opened(tmp_path):
    payload = pickle.dumps(Payload(tmp_path / "ran"))
    write_tar(tmp_path / "a.tar", labelled([1]) | {"1.pyd": payload, "1.pth": payload, "1.pickle": payload})
    assert contents(open_images(str(tmp_path))) == [(b"\1" * 192, 1)]
    assert not (tmp_path / "ran").exists()


def test_too_many_members_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_index, "MAX_MEMBERS", 5)
    with pytest.raises(UserError, match="over the limit of 5 members"):
        open_images(str(write_tar(tmp_path / "a.tar", labelled(range(3)))))


def test_shards_stream_from_a_url_within_the_cache_limit(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("BEIT_ADAPT_CACHE", str(tmp_path))
    monkeypatch.setenv("BEIT_ADAPT_SHARD_CACHE_GB", "0")
    with served(shards) as url:
        remote = open_images(url)
        assert not list(tmp_path.glob("shards/*.tar"))
        assert contents(remote) == contents(open_images(str(shards)))
        assert len(list(tmp_path.glob("shards/*.tar"))) == 1
        with pytest.raises(UserError, match=r"did not serve a valid _info\.json.*: the server has no such file"):
            open_images(f"{url}/elsewhere")
    with pytest.raises(UserError, match=r": the download ended with status 7$"):
        open_images("pipe:exit 7 # {}")


def test_a_failed_download_is_tried_again(shards, tmp_path, monkeypatch):
    remote = open_images(f"pipe:cat {shutil.copytree(shards, tmp_path / 'server')}/{{}}")
    first, second = tmp_path / "server/shard-000000.tar", tmp_path / "server/shard-000001.tar"
    first.unlink()
    second.unlink()
    monkeypatch.setattr(
        "beit_adapt.data.remote_shards.time.sleep", lambda pause: pause == 5 and shutil.copy(shards / first.name, first)
    )
    assert remote.image(0).size == (64, 64)
    with pytest.raises(UserError, match=r"shard-000001\.tar could not be fetched"):
        remote.image(20)


def test_a_download_with_other_content_is_not_kept(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("beit_adapt.data.remote_shards.RETRY_PAUSES", [0])
    served_shard = shutil.copytree(shards, tmp_path / "server") / "shard-000000.tar"
    served_shard.write_bytes(served_shard.read_bytes().replace(b"filename", b"filenome"))
    remote = open_images(f"pipe:cat {served_shard.parent}/{{}}")
    with pytest.raises(UserError, match=r"its checksum is not the one in _info\.json"):
        remote.image(0)
    shutil.copy(shards / served_shard.name, served_shard)
    assert contents(remote) == contents(open_images(str(shards)))


def test_sharding_passes_over_broken_files_but_not_over_a_disk_that_has_gone(world, tmp_path, monkeypatch, capsys):
    images = shutil.copytree(world / "scenes/dusk_val/images", tmp_path / "images")
    (images / "link.png").symlink_to("nothing")
    for cut in (save(noise(64, 64), images / name) for name in ("cut.jpg", "cut.png")):
        cut.write_bytes(cut.read_bytes()[:1500])
    cli("shard", images, "--out", tmp_path / "whole")
    shown = capsys.readouterr().out
    assert "Wrote 12 of 15 images" in shown and all(name in shown for name in ("link.png", "cut.jpg", "cut.png"))
    monkeypatch.setattr(Progress, "advance", lambda _: shutil.rmtree(images, ignore_errors=True))
    assert "No such file" in refusal("shard", images, "--out", tmp_path / "cut")
    assert not (tmp_path / "cut/_info.json").exists()


def test_a_download_that_falls_silent_is_tried_again(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("beit_adapt.data.downloading.SILENT_SECONDS", 2)
    hang = tmp_path / "hang"
    remote = open_images(f"pipe:if rm {hang}; then head -c 999 {shards}/{{}}; sleep 600; else cat {shards}/{{}}; fi")
    hang.touch()
    assert contents(remote) == contents(open_images(str(shards)))
    assert "shard-000000.tar failed: nothing came for 2 seconds" in capsys.readouterr().err


def test_a_loader_does_not_queue_for_a_shard_until_the_other_ranks_give_up(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("BEIT_ADAPT_CACHE", str(tmp_path))
    monkeypatch.setattr("beit_adapt.data.remote_shards.TURN_SECONDS", 1)
    remote = open_images(f"pipe:cat {shards}/{{}}")
    remote.image(0)
    (shard,) = tmp_path.glob("shards/*.tar")
    with FileLock(shard.with_suffix(".lock")):
        remote.image(0)  # a shard that is there needs no turn
        shard.unlink()
        with pytest.raises(UserError, match=r"000\.tar has not come .* in 0:00:01"):
            remote.image(0)


def test_sharding_takes_the_training_split_alone(world, tmp_path):
    for split, domain in {"train": "day", "val": "dusk"}.items():
        shutil.copytree(world / "objects" / domain, tmp_path / "data" / split)
    cli("shard", tmp_path / "data", "--out", tmp_path / "shards")
    assert open_images(str(tmp_path / "shards")).class_names == ("car", "house", "tent", "tree")


@pytest.mark.parametrize("names", ["train val", "train Test", "train eval", "train val test", "part val"])
def test_held_out_shards_are_not_trained_on(names, tmp_path):
    for length, name in enumerate(names.split(), start=2):
        write_tar(tmp_path / f"birds-{name}-000.tar", labelled(range(length)))
    assert [len(open_images(str(tmp_path), split)) for split in ("train", "validation")] == [2, 3]


@pytest.mark.parametrize(("listed", "taken"), [("test val", "val"), ("train test", "test"), ("train test val", "val")])
def test_a_lists_validation_split_is_found(listed, taken):
    assert pick_split({"splits": {name: name for name in listed.split()}}, "validation", "shards") == taken


def test_listed_names_never_reach_a_shell(tmp_path):
    listed = {"filenames": [f"a.tar; touch {tmp_path}/ran"], "shard_lengths": [1]}
    (tmp_path / "_info.json").write_text(json.dumps({"splits": {"train": listed}}))
    with pytest.raises(UserError, match="Shard names hold only"):
        open_images(f"pipe:cat {tmp_path}/{{}}").image(0)
    assert not (tmp_path / "ran").exists()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=200).filter(sum), st.integers(0, 99), st.integers(0, 3))
def test_every_epoch_visits_each_sample_once(lengths, seed, epoch):
    count = sum(lengths)
    positions = range(epoch * count, (epoch + 1) * count)
    forward, backward = SampleOrder(lengths, seed), SampleOrder(lengths, seed)
    visited = [forward[position] for position in positions]
    assert sorted(visited) == list(range(count))
    assert [backward[position] for position in reversed(positions)] == visited[::-1]


def test_reads_stay_within_a_window_of_shards_and_epochs_differ():
    order = SampleOrder([50] * 1000, 0)
    shards = np.array([order[position] for position in range(100_000)]).reshape(2, -1) // 50
    assert 50 < len(set(shards[0, 20_000:20_500])) <= order_module.SHARD_WINDOW + 15
    assert (shards[0] == shards[1]).mean() < 0.01


@pytest.mark.parametrize("written", ["sorted", "shuffled", "without classes"])
def test_only_shuffled_shards_are_read_through_a_window(written, tmp_path, monkeypatch):
    for module in ("order", "shards"):
        monkeypatch.setattr(f"beit_adapt.data.{module}.SHARD_WINDOW", 2)
    labels, names = np.arange(600) // 60, [f"{shard:02d}.tar" for shard in range(20)]
    if written == "shuffled":
        np.random.default_rng(0).shuffle(labels)
    for name, part in zip(names, labels.reshape(20, 30), strict=True):
        classes = {} if written == "without classes" else {f"{n}.cls": b"%d" % label for n, label in enumerate(part)}
        write_tar(tmp_path / name, {f"{n}.png": png(0) for n in range(30)} | classes)
    listed = {"filenames": names, "shard_lengths": [30] * 20}
    (tmp_path / "_info.json").write_text(json.dumps({"splits": {"train": listed}}))

    order = open_images(str(tmp_path)).order(0)
    batches = np.array([order[position] for position in range(600)]).reshape(-1, 40)
    assert min(len(set(labels[batch])) for batch in batches) >= 8
    assert (len(set(batches[0] // 30)) <= 4) == (written == "shuffled")
    with served(tmp_path) as url:
        if written == "sorted":
            with pytest.raises(UserError, match="sorted by class"):
                open_images(url).order(0)
        else:
            assert open_images(url).order(0)[0] == SampleOrder([30] * 20, 0)[0]


@pytest.mark.parametrize(("classes", "length"), [(2, 10), (10, 50), (1000, 1250), (21_000, 10_000)])
def test_shuffled_shards_pass_as_mixed(classes, length):
    draws = np.random.default_rng(0).zipf(1.3, (50, 4, length)) % classes
    assert all(map(are_mixed, draws))


def test_a_stopped_sharding_keeps_the_shards_whose_files_are_unchanged(shards, world, tmp_path, monkeypatch):
    images = shutil.copytree(world / "objects/day", tmp_path / "images")
    command, pixels, read = ("shard", images, "--samples_per_shard 20 --out", tmp_path / "out"), FolderImages.pixels, []

    def counted(self, index, limit):
        if len(read) == limit:
            raise ImageOutOfReach("The disk has gone.")
        read.append(self.source(index))
        return pixels(self, index)

    monkeypatch.setattr("beit_adapt.data.loader.FILES_PER_TASK", 20)
    monkeypatch.setattr(FolderImages, "pixels", partialmethod(counted, limit=45))
    assert "has gone" in refusal(*command)
    read[0].chmod(0o600)
    read.clear()
    monkeypatch.setattr(FolderImages, "pixels", partialmethod(counted, limit=None))
    cli(*command)
    assert len(read) == 20 + 8
    resumed, unbroken = ({file.name: file.read_bytes() for file in out.iterdir()} for out in (command[-1], shards))
    assert resumed == unbroken


def test_a_shard_of_broken_files_is_dropped_and_a_set_of_them_is_refused(tmp_path):
    images = folder_of(tmp_path / "images", a=1, b=2)
    (images / "c.png").touch()
    cli("shard", images, "--samples_per_shard 1 --out", tmp_path / "some")
    assert open_images(str(tmp_path / "some")).shard_lengths == [1, 1] and len(list(tmp_path.glob("some/*"))) == 3
    (images / "b.png").write_bytes(b"")
    assert "2 of the 3 images" in refusal("shard", images, "--out", tmp_path / "most")


def test_only_larger_images_are_shrunk(tmp_path):
    large = Image.fromarray(noise(6, 9)).resize((90, 60), Image.BICUBIC)
    for name, image in {"a/0.jpg": large, "b/0.tif": large, "c/0.jpg": large.resize((99, 20))}.items():
        save(image, tmp_path / "images" / name, **({"quality": 100} if name.endswith("jpg") else {}))
    cli("shard", tmp_path / "images", "--shorter_side 40 --out", tmp_path / "out")
    packed = open_images(str(tmp_path / "out"))
    lossy, exact, small = sorted(range(3), key=packed.label)
    expected = np.asarray(large.resize((60, 40), Image.BICUBIC), int)
    assert np.abs(packed.image(exact) - expected).max() <= 1 and np.abs(packed.image(lossy) - expected).mean() < 8
    assert packed.source(small) == (tmp_path / "images/c/0.jpg").read_bytes()


def test_no_shard_is_left_out_unnoticed(shards, tmp_path, capsys):
    both = folder_of(tmp_path / "both", loose_a=1)
    write_tar(both / "loose/more.tar", labelled([1]))
    assert len(open_images(str(both))) == 1 and "left out: loose/more.tar" in capsys.readouterr().out
    write_tar(shutil.copytree(shards, both / "packed") / "added.tar", labelled([1]))
    assert len(open_images(str(both / "packed"))) == 48 and "not list them: added.tar" in capsys.readouterr().out
    with pytest.raises(UserError, match="holds shards in packed/"):
        open_images(str(both))


def test_a_cache_that_cannot_hold_the_window_is_refused(shards, monkeypatch):
    remote, size = open_images(f"pipe:cat {shards}/{{}}"), sum(file.stat().st_size for file in shards.glob("*.tar"))
    monkeypatch.setenv("BEIT_ADAPT_SHARD_CACHE_GB", str(1.01 * size / 1e9))
    assert remote.order(0).length == 48
    for budget, cause in ((0.9 * size / 1e9, "more than the cache holds"), ("50GB", "plain number")):
        monkeypatch.setenv("BEIT_ADAPT_SHARD_CACHE_GB", str(budget))
        with pytest.raises(UserError, match=cause):
            remote.order(0)


def test_sharding_continues_after_a_stop_in_its_last_moves(shards, world, tmp_path):
    out = shutil.copytree(shards, tmp_path / "out")
    (out / DRAFTS).mkdir()
    (out / "shard-000002.tar").rename(out / DRAFTS / "shard-000002.tar")
    cli("shard", world / "objects/day", "--samples_per_shard 20 --out", out)
    assert sorted(os.listdir(out)) == sorted(os.listdir(shards)) and len(open_images(str(out))) == 48


def test_a_broken_file_whose_name_is_not_utf8_is_left_out(tmp_path, capfd):
    (folder_of(tmp_path / "images", a=1) / os.fsdecode(b"caf\xe9.jpg")).touch()
    cli("shard", tmp_path / "images", "--out", tmp_path / "out")
    assert "Wrote 1 of 2" in capfd.readouterr().out
