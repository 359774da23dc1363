import json
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score, roc_auc_score

from beit_adapt.data.class_sets import imagenet_wnids
from beit_adapt.errors import UserError
from openset_eval.folders import contradictions, read_folder
from openset_eval.lists import Targets, plain_path, read_list, require_class_numbers
from openset_eval.metrics import score_submission, subsets
from openset_eval.submissions import Submission
from tests.support import cli, noise, refusal, results, save

LIST = "./a/one.jpg 0\n./a/two b.JPG 1\n./b/é.png 1\n./b/x.y.png 2\n./b/5.png 7\n"
SUBMISSION = "./a/one.jpg 0 0.1\n./a/two b.JPG 0 -2\n./b/é.png 1 0.6\n./b/x.y.png 1 5e-1\n./b/5.png 0 3\n"
VARIANTS = {
    "clean": lambda text: text,
    "crlf and mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace("g ", "g\t").replace("G ", "G\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "header": lambda text: "path label\n" + text,
    "backslashes": lambda text: text.replace("/", "\\"),
    "root": lambda text: text.replace("./", "<root>/"),
    "decomposed": lambda text: text.replace("é", "e\u0301"),
    "reversed": lambda text: "\n".join(text.splitlines()[::-1]),
}


def scoring(folder, listed=LIST, submitted=SUBMISSION, known=2):
    (folder / "list.txt").write_bytes(listed.encode())
    (folder / "pred.txt").write_bytes(submitted.encode())
    return [
        "visda",
        "--list",
        folder / "list.txt",
        "--submission",
        folder / "pred.txt",
        "--known_classes",
        known,
        "--out",
        folder,
    ]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("file", ["listed", "submitted"])
def test_files_as_users_save_them_score_the_same(variant, file, tmp_path):
    cli(scoring(tmp_path, **{file: VARIANTS[variant]({"listed": LIST, "submitted": SUBMISSION}[file])}))
    found = results(tmp_path)
    assert (found["acc"], found["auroc"], found["source_only"]["fpr95"]) == pytest.approx((200 / 3, 500 / 6, 100 / 3))


@pytest.mark.parametrize(
    ("submitted", "named"),
    [
        (SUBMISSION.replace("./b/é.png 1 0.6\n", ""), "missing 1 of the list's lines, first ./b/é.png"),
        (SUBMISSION + "a/one.jpg 1 0\n", "line 6: a/one.jpg is already on line 1"),
        (SUBMISSION + "c.jpg 1 0\n", "line 6: c.jpg is not in the list"),
        (SUBMISSION.replace("0.6", "nan"), "line 3: the score 'nan'"),
        (SUBMISSION.replace("0.6", "0,6"), "line 3: expected"),
        (SUBMISSION.replace("0 3", "2 3"), "line 5: class 2 is not one of the 2 known"),
    ],
)
def test_faulty_submissions_are_refused_by_line(submitted, named, tmp_path):
    assert named in refusal(scoring(tmp_path, submitted=submitted))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("a.jpg 1\nb.jpg\n", "line 2: some lines have a label"),
        ("a.jpg\nb.jpg 1\n", "line 2: some lines have a label"),
        ("a.jpg -1\n", "line 1: '-1' is not a class number"),
        ("a.jpg 1\n./a.jpg 1\n", "line 2: ./a.jpg is already on line 1"),
        ("a.heic 1\nb.jpg 1\n", "line 1: expected"),
        ("\n", "no lines"),
    ],
)
def test_faulty_lists_are_refused_by_line(text, named, tmp_path):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(UserError, match=named):
        read_list(tmp_path / "list.txt", None)


@given(
    st.dictionaries(
        st.text("ab1 ,;._é/", max_size=20).map(lambda stem: f"x{stem}.jpg"), st.integers(0, 2000), min_size=1
    ),
    st.sampled_from([" ", "\t", "  ", ",", " ; "]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_list_round_trips(tmp_path_factory, labels, separator, ending):
    file = tmp_path_factory.mktemp("list") / "list.txt"
    file.write_bytes(ending.join(f"{path}{separator}{label}" for path, label in labels.items()).encode())
    targets = read_list(file, None)
    assert dict(zip(targets.paths, targets.labels, strict=True)) == labels


def test_auroc_without_unknowns_is_undefined(tmp_path, capsys):
    cli(scoring(tmp_path, known=1000))
    assert (results(tmp_path)["acc"], results(tmp_path)["auroc"]) == (40, None)
    assert "AUROC is undefined" in capsys.readouterr().out


@pytest.mark.data
def test_the_challenges_sample_submission(real_data, tmp_path):
    folder = real_data / "visda21"
    cli("visda --submission", folder, "--list", folder / "objectnet_imagenet_c_r_o_filelist.txt", "--out", tmp_path)
    found = results(tmp_path)
    assert (found["acc"], found["auroc"]) == pytest.approx((32.7125, 51.0147), abs=5e-5)
    images = {name: subset["images"] for name, subset in found["source_only"]["subsets"].items()}
    assert images == {"imagenet_c_and_r": 17304, "imagenet_o": 1034, "objectnet": 10031}


def test_intervals_are_those_of_a_plain_bootstrap(tmp_path):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 3, 6000)
    submission = Submission(np.zeros(6000, int), rng.normal(labels == 2))
    found = score_submission(Targets(tmp_path, ["x.jpg"] * 6000, labels), submission, 2)
    draws = rng.integers(0, 6000, (300, 6000))
    aurocs = [100 * roc_auc_score(labels[draw] == 2, submission.scores[draw]) for draw in draws]
    accuracies = [100 * (labels[draw] == 0).sum() / (labels[draw] < 2).sum() for draw in draws]
    assert found["auroc_interval"] == pytest.approx(np.percentile(aurocs, [2.5, 97.5]), abs=0.35)
    assert found["acc_interval"] == pytest.approx(np.percentile(accuracies, [2.5, 97.5]), abs=0.35)


def folder_of(root, *names):
    for name in names:
        save(noise(4, 4), root / name, format="PNG")
    return root


def test_imagenet_variants_as_downloaded(tmp_path):
    r = read_folder(folder_of(tmp_path / "imagenet-r", "n01443537/a.jpg", "n15075141/a.jpg"), imagenet_wnids(), None)
    assert r.labels.tolist() == [1, 999] and not subsets(r)
    c = read_folder(
        folder_of(tmp_path / "c", "fog/1/n01443537/a.JPEG", "snow/1/n01443537/a.JPEG"), imagenet_wnids(), None
    )
    assert c.labels.tolist() == [1, 1] and list(subsets(c)) == ["fog", "snow"]
    o = read_folder(folder_of(tmp_path / "imagenet-o", "n01443537/a.b.JPEG"), imagenet_wnids(), None)
    assert o.labels.tolist() == [1000] and plain_path(o.paths[0]) == "n01443537/a.b.JPEG"


def test_imagenet_o_is_unknown_beside_other_sets_too(tmp_path):
    root = folder_of(tmp_path, "imagenet_c_and_r/n01443537/a.jpg", "imagenet_o/n01443537/a.jpg")
    assert read_folder(root, imagenet_wnids(), None).labels.tolist() == [1, 1000]
    assert read_folder(root, imagenet_wnids(), False).labels.tolist() == [1, 1]
    (folder_of(root, "zip/objectnet/images/bike/a.png") / "zip/objectnet/mappings").mkdir()
    with pytest.raises(UserError, match="objectnet is ObjectNet"):
        read_folder(root, imagenet_wnids(), None)


def test_all_unknown_is_not_dropped_for_a_list(tmp_path):
    assert "is for a folder" in refusal(scoring(tmp_path), "--all_unknown true")


def test_a_class_folder_may_have_sub_folders(tmp_path):
    root = folder_of(tmp_path, "cat/a.jpg", "dog/more/a.jpg", "wolf/more/a.jpg")
    assert read_folder(root, ["cat", "dog"], None).labels.tolist() == [0, 1, 2]
    assert read_folder(root / "cat", ["cat", "dog"], None).labels.tolist() == [0]
    by_severity = folder_of(tmp_path.parent / "by_severity", "fog/1/2/a.jpg", "fog/1/9/a.jpg")
    assert read_folder(by_severity, ["1", "2"], None).labels.tolist() == [1, 2]
    with pytest.raises(UserError, match="several classes: cat, dog"):
        read_folder(folder_of(root, "dog/cat/a.jpg"), ["cat", "dog"], None)


@pytest.mark.parametrize(
    ("names", "labels", "refused"),
    [("123", [1, 2, 3], True), ("123", [0, 1, 3], False), ("012", [1, 2], False), ("abc", [1, 2, 3], False)],
)
def test_class_names_are_not_taken_for_their_numbers(names, labels, refused, tmp_path):
    with pytest.raises(UserError, match="'1' is 0") if refused else nullcontext():
        require_class_numbers(Targets(tmp_path, [], np.array(labels)), list(names), tmp_path)


def test_objectnet_as_downloaded(tmp_path):
    folder_of(tmp_path, "images/bike/a.png", "images/bike/b.png", "images/bike/c.png", "images/soap/a.png")
    (tmp_path / "mappings").mkdir()
    files = {
        "imagenet_to_label_2012_v2": "tandem, bicycle\nmountain bike\n",
        "pytorch_to_imagenet_2012_id.json": json.dumps({"444": 0, "671": 1}),
        "objectnet_to_imagenet_1k.json": json.dumps({"Bicycle": "tandem, bicycle; mountain bike"}),
        "folder_to_objectnet_label.json": json.dumps({"bike": "Bicycle", "soap": "Soap"}),
    }
    for name, text in files.items():
        (tmp_path / "mappings" / name).write_text(text)
    figures = score_submission(
        read_folder(tmp_path, imagenet_wnids(), None), Submission(np.array([444, 671, 5, 5]), np.arange(4.0)), 1000
    )
    assert (figures["unknown"], figures["acc"], figures["auroc"]) == (1, pytest.approx(200 / 3), 100)


def test_class_folders_match_whatever_their_case_separators_and_depth(tmp_path):
    root = folder_of(tmp_path, "Dog/a.jpg", "house/a.jpg", "sea-lion/a.jpg", "test/dog/camera/a.jpg")
    targets = read_folder(root, ["dog", "horse", "sea_lion"], None)
    assert targets.labels.tolist() == [0, 3, 2, 0] and targets.remarks[0].endswith("unknown: house.")
    assert read_folder(root, ["dog", "Dog"], None).labels.tolist() == [1, 2, 2, 0]


def test_labels_that_contradict_their_folders_are_remarked_on(tmp_path):
    paths, names = ["x/fox/a.jpg", "x/fox/b.jpg", "Dog/a.jpg", "owl/a.jpg"], ("cat", "dog", "fox")
    assert not contradictions(Targets(tmp_path, paths, np.array([2, 2, 3, 0])), names)  # ImageNet-O's dogs are unknown
    (remark,) = contradictions(Targets(tmp_path, paths, np.array([1, 1, 0, 2])), names)
    assert remark.startswith("3 labels") and "fox/ have the label 1, the model's 'dog'; its 'fox' is 2" in remark
    in_english = [f"name {number}" for number in range(1000)]
    assert contradictions(Targets(tmp_path, ["n01443537/a.jpg"], np.array([0])), in_english)  # ImageNet-R's own numbers


def test_the_threshold_and_each_classes_accuracy(tmp_path):
    rng = np.random.default_rng(0)
    labels, classes = rng.choice([0, 2, 3], 900), rng.integers(0, 3, 900)
    scores, known = rng.normal(labels == 3), labels < 3
    found = score_submission(Targets(tmp_path, ["x.jpg"] * 900, labels), Submission(classes, scores), 3)
    flagged = scores >= found["threshold95"]
    assert 0.95 <= flagged[~known].mean() < 0.955 and 100 * flagged[known].mean() == pytest.approx(found["fpr95"])
    recalls = 100 * recall_score(labels[known], classes[known], labels=[0, 2], average=None)
    assert found["class_acc"] == pytest.approx(dict(zip("02", recalls, strict=True)))


def test_a_few_hits_claim_no_certainty(tmp_path):
    labels = np.array([0, 0, 0, 1])
    found = score_submission(Targets(tmp_path, ["x.jpg"] * 4, labels), Submission(0 * labels, 1.0 * labels), 1)
    assert (found["acc"], found["acc_interval"], found["auroc"], found["auroc_interval"]) == (100, None, 100, None)
