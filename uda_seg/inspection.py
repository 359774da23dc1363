"""`beit-adapt inspect`: what a data set holds, before any training. It takes the other stages' sets too."""

from pathlib import Path

from beit_adapt.console import say, show_table
from beit_adapt.data.addresses import open_images
from beit_adapt.data.images import read_image
from beit_adapt.data.mask_names import MASK_FOLDER
from beit_adapt.data.survey import Survey, survey_images, survey_pictures
from beit_adapt.errors import UserError
from beit_adapt.pictures import save_sheet
from beit_adapt.reports.page import Section, Table, write_page
from beit_adapt.reports.sections import sheet
from beit_adapt.signing import signed
from uda_seg.class_file import find_coding, with_ignored
from uda_seg.layouts import IMAGES_ONLY, ImageSplit, LabelledSplit, detect_layout
from uda_seg.mask_survey import MaskSurvey
from uda_seg.masks import Coding
from uda_seg.settings import InspectSettings

PRINTED_ROWS, LISTED_PROBLEMS = 40, 1000


def _survey_masks(survey: Survey, data: LabelledSplit, readable: list[int], settings: InspectSettings) -> None:
    try:
        coding = data.coding(with_ignored(find_coding(data, settings.classes), settings.ignore_label, data))
    except UserError as problem:
        survey.problems.insert(0, str(problem))
        coding = Coding.plain(())
    masks = MaskSurvey(survey, data, coding)
    survey.tables += masks.tables()
    survey.problems[:0] = masks.problems()
    masks.draw(readable)


def survey_of(settings: InspectSettings) -> Survey:
    root = settings.data
    if root.is_file() or (layout := detect_layout(root)) is IMAGES_ONLY:
        return survey_images(open_images(str(root), settings.split))
    labelled, problems = (root / layout.labels).is_dir(), []
    paired = None
    if labelled:
        try:
            paired = LabelledSplit(root, settings.split, complete=False)
        except UserError as problem:
            problems.append(f"{problem} The masks were not checked.")
    elif others := [path for path in sorted(root.iterdir()) if path.is_dir() and MASK_FOLDER.match(f"{path.name}/")]:
        problems.append(f"{others[0]} is not read. Masks belong in {root / layout.labels}.")
    data = paired or ImageSplit(root, settings.split)
    split = f", {settings.split} split" if layout.split_pattern else ""
    survey = Survey(
        f"{data.layout.name}{split}, {'with' if labelled else 'without'} masks", len(data), problems=problems
    )
    readable = survey.read_images(lambda index: read_image(data.images[index]), data.images.__getitem__)
    if isinstance(data, LabelledSplit):
        _survey_masks(survey, data, readable, settings)
    else:
        survey_pictures(survey, lambda index: read_image(data.images[index]), readable)
    return survey


def _print(survey: Survey, page: Path) -> None:
    for table in survey.tables:
        if table.rows:
            cut = f", the first {PRINTED_ROWS}" if len(table.rows) > PRINTED_ROWS else ""
            show_table(table.caption + cut, table.header, [list(map(str, row)) for row in table.rows[:PRINTED_ROWS]])
    say(f"{len(survey.problems):,} problem(s):" if survey.problems else "No problems found.")
    for problem in survey.problems[:PRINTED_ROWS]:
        say(f"  {problem}")
    say(f"The tables, a picture and up to {LISTED_PROBLEMS:,} problems are in {page}.")


def _sections(survey: Survey, overview: Path) -> list[Section]:
    pictures = []
    if survey.pictures:
        save_sheet(overview, survey.captions, survey.pictures, classes=survey.legend)
        pictures.append(sheet("From across the set", overview))
    problems = Table("", ["problem"], [[problem] for problem in survey.problems[:LISTED_PROBLEMS]])
    return [Section("Problems", [problems]), Section("Contents", survey.tables), Section("Picture", (), pictures)]


def run(settings: InspectSettings) -> None:
    if settings.out.is_relative_to(settings.data.resolve()):
        raise UserError(f"--out: a picture in {settings.out} would join the data. Choose a folder outside it.")
    with signed(settings.out / "inspection.html") as page, signed(settings.out / "overview.png") as overview:
        survey = survey_of(settings)
        summary = f"{survey.images:,} images; laid out as {survey.layout}; {len(survey.problems):,} problem(s)."
        write_page(page, str(settings.data), summary, _sections(survey, overview))
    say(f"{settings.data}: {summary}\n")
    _print(survey, page)
