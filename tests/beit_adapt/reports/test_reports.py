import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from sklearn.metrics import auc
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from beit_adapt.errors import require_finite
from beit_adapt.pictures import colour_of
from beit_adapt.reports import charts, sections
from beit_adapt.reports.record import read_records
from beit_adapt.reports.writing import write_report
from beit_adapt.training import loop, outputs
from beit_adapt.training.metrics_log import MetricsLog, read_log
from tests.support import assert_identical, cli, last_state, metrics, refusal, results, run_until, words
from uda_seg.task import AdaptationTask

NAMES = ["<script>alert(1)</script>", "step", "$x^$ & <b>", "{{ 7 * 7 }}", "天空", '"><img src=x onerror=alert(2)>']


def page_of(folder):
    return (folder / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_in_a_browser_the_report_stands_alone_and_names_stay_text(trainers, world, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    run, flags = tmp_path / "<i>run", ["--classes", tmp_path / "classes.txt", "--val", world / "scenes/dusk_val"]
    cli(trainers["uda"], flags, "--feature_distance.classes [] --train.log_every 2 --train.eval_every 3 --out", run)
    alone = shutil.copy(run / "report.html", tmp_path / "alone.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        alarms, requests = [], []
        page.on("dialog", lambda dialog: (alarms.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(alone.as_uri())
        assert page.inner_text("h1") == "<i>run"
        cells = page.locator("figure", has=page.get_by_text("IoU", exact=True)).locator("td").all_inner_texts()
        assert cells == [text for name, iou in results(run)["iou"].items() for text in (name, f"{iou:.2f}")]
        assert cells[::2] == page.locator(".matrix th").all_inner_texts()[1:] == NAMES
        strips = page.locator("figure", has_text="Images, labels and predictions")
        assert strips.locator(".legend span").all_inner_texts() == NAMES
        drawn = dict(page.eval_on_selector_all("img", "all => all.map(image => [image.alt, image.naturalWidth])"))
        assert {"loss", "miou", "agreement", "IoU by class"} <= drawn.keys() and min(drawn.values()) > 300
        assert (alarms, page.locator("script, b").count()) == ([], 0)
        assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.locator("table").first.bounding_box()["width"] < 375  # with the weights' checksum in it


@pytest.mark.parametrize(
    ("name", "picture"), [("tokenizer", "Reconstructions"), ("pretrain", "filled in"), ("uda", "labels and")]
)
def test_the_report_is_current_during_training_and_leaves_the_weights_alone(
    name, picture, trainers, tmp_path, monkeypatch
):
    arguments = [*trainers[name], "--train.steps", "3", "--train.log_every", "1"]
    cli(arguments, "--out", tmp_path / "plain")
    pages, take_step = [], loop.Trainer.take_step
    monkeypatch.setattr(outputs, "REPORT_SECONDS", 0)
    monkeypatch.setattr(outputs, "REPORT_SHARE", float("inf"))
    monkeypatch.setattr(
        loop.Trainer, "take_step", lambda *all: (pages.append(page_of(tmp_path / "run")), take_step(*all))
    )
    cli(arguments, "--out", tmp_path / "run")
    assert "Training, at step 0 of 3" in pages[0]
    assert all(text in pages[2] for text in ("Training, at step 2 of 3", 'alt="loss"', picture, '"refresh"'))
    assert "Finished" in page_of(tmp_path / "run") and '"refresh"' not in page_of(tmp_path / "run")
    assert_identical(last_state(tmp_path / "run"), last_state(tmp_path / "plain"))


def test_a_fault_in_the_report_does_not_end_the_run(trainers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(AdaptationTask, "draw", lambda *_: 1 / 0)
    cli(trainers["uda"], "--train.steps 2 --out", tmp_path)
    assert results(tmp_path)["steps"] == 2 and "Could not write the report" in capsys.readouterr().out


def test_the_page_does_not_grow_with_the_run(tmp_path):
    (tmp_path / "results.json").write_text("{}")
    losses = np.random.default_rng(0).random(50_000).tolist()
    lines = (json.dumps({"step": step, "loss": loss}) for step, loss in enumerate(losses))
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    write_report(tmp_path)
    assert 10_000 < len(page_of(tmp_path)) < 40_000


def test_the_open_set_report_draws_the_curve_that_was_scored(classifier, world, tmp_path):
    cli("visda --model", classifier, "--list", world / "objects/dusk.txt", "--out", tmp_path)
    found = results(tmp_path)
    for name, curves in found["curves"].items():
        assert auc(*np.transpose(curves["roc"])) / 100 == pytest.approx(found["scores"][name]["auroc"], abs=0.01)
        assert {group: sum(counts) for group, counts in curves["counts"].items()} == {"known": 24, "unknown": 12}
    assert 'alt="ROC"' in page_of(tmp_path) and 'alt="max_softmax"' in page_of(tmp_path)


def test_runs_are_compared_in_one_page(trainers, segmenter, world, tmp_path):
    other = tmp_path / "other"
    cli(trainers["uda"], "--method source_only --val", world / "scenes/dusk_val", "--out", other)
    cli("compare", segmenter, other, "--out", tmp_path)
    page = (tmp_path / "comparison.html").read_text()
    assert (
        "<td>miou</td><td>{:.2f}</td><td>{:.2f}</td>".format(*(results(run)["miou"] for run in (segmenter, other)))
        in page
    )
    assert "<td>method</td><td>cdac</td><td>source_only</td>" in page and "<td>crop</td>" not in page
    assert "is not a run" in refusal("compare", segmenter, world, "--out", tmp_path)


def test_tensorboard_shows_each_step_once_after_a_fall_back(trainers, tmp_path, monkeypatch):
    arguments = [*trainers["uda"], "--train.log_every", "1", "--train.save_every", "2", "--out", tmp_path]
    run_until(4, monkeypatch, arguments)
    assert "Stopped, at step 4 of 6" in page_of(tmp_path)
    shutil.rmtree(max((tmp_path / "state").iterdir()))
    cli(arguments)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        [line["loss"] for line in metrics(tmp_path)]
    )
    assert "pseudo_label_shares/sky" in events.Tags()["scalars"]


def test_rewinding_keeps_whole_lines_whatever_the_classes_are_called(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "iou": {"step": 2.0}}\n{"step": 2, "lo{"step": 3}\n{"step": 9}\n'
    )
    MetricsLog(tmp_path).rewind(5)
    assert read_log(tmp_path / "metrics.jsonl") == [{"step": 1, "iou": {"step": 2.0}}]


def test_a_diverged_run_shows_a_gap_and_its_skipped_steps(tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr(sections, "line_chart", lambda name, lines, **_: drawn.update({name: lines[""]}))
    lines = [{"step": 1, "loss": 1.0, "skipped_steps": 0}, {"step": 2, "loss": None, "skipped_steps": 1}]
    lines += [{"step": 2, "acc": 50.0, "auroc": None}] * 2  # evaluated again, which makes no curve
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "results.json").write_text("{}")
    sections.curves(read_records([tmp_path]))
    np.testing.assert_equal(drawn, {"loss": [(1, 1.0), (2, np.nan)], "skipped_steps": [(1, 0), (2, 1)]})


def test_a_curve_keeps_to_one_validation_set(tmp_path):
    lines = [{"step": 1, "loss": 1.0}, *({"step": 1 + n, "split": split, "acc": 50.0} for n, split in enumerate("abb"))]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "config.yaml").write_text("val: b")
    (record,) = read_records([tmp_path])
    assert record.log == [lines[0], *lines[2:]]


@pytest.mark.parametrize("text", ["", "a: [1"])
def test_settings_that_cannot_be_read_are_named(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    assert "config.yaml does not hold" in refusal("compare", tmp_path, "--out", tmp_path / "out")


def test_a_long_curve_keeps_its_spikes_and_survives_a_few_gaps():
    values = np.ones(40_000)
    values[::50], values[20_001], values[-1600:] = np.nan, 12, np.nan
    _, mean, low, high = charts.summed_up(list(enumerate(values)))
    assert np.isnan(mean).tolist() == [False] * 240 + [True] * 10 and (np.nanmin(low), np.nanmax(high)) == (1, 12)


def test_among_many_classes_a_collapsed_one_can_be_found(tmp_path):
    shares = {f"class {number}": 1 / 150 for number in range(150)}
    lines = [{"step": step, "loss": 1.0, "pseudo_label_shares": shares} for step in (1, 2)]
    lines[1] |= {"pseudo_label_shares": shares | {"class 77": 0.0}, "collapsed": ["class 77"]}
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "results.json").write_text("{}")
    write_report(tmp_path)
    legend = sections.curves(read_records([tmp_path])).pictures[-1].legend
    assert len(legend) == 10 and ("class 77", colour_of(77)) in legend
    assert "collapsed in the pseudo-labels: class 77" in page_of(tmp_path)


def test_the_page_follows_a_failed_evaluation_and_the_resume(trainers, tmp_path, monkeypatch):
    arguments, pages = words(trainers["uda"], "--train.steps 2 --train.eval_every 1 --out", tmp_path), []
    with monkeypatch.context() as patch:
        patch.setattr(AdaptationTask, "evaluate", lambda _: require_finite(False))
        assert "diverged" in refusal(arguments)
    assert "Stopped during evaluation, at step 1" in page_of(tmp_path) and '"refresh"' not in page_of(tmp_path)
    monkeypatch.setattr(AdaptationTask, "after_step", lambda *_: pages.append(page_of(tmp_path)))
    cli(arguments)
    assert "Training, at step 1 of 2" in pages[0]
