import csv
import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from countersynth_training.cli import main
from countersynth_training.cohorts.cache import Cohort
from countersynth_training.equity.experiment.bank import REAL
from countersynth_training.equity.experiment.designs import DESIGNS, Method
from countersynth_training.equity.experiment.learning import Learner
from countersynth_training.equity.experiment.objectives import ConfounderAdversary, GroupDRO
from countersynth_training.equity.experiment.recipe import read_recipe
from countersynth_training.equity.experiment.study import Study
from napari_countersynth.models.bundle import read_card

GRID = "grid={shape=[24,32,24], spacing_mm=7.0}"
TINY = [
    "folds=2",
    "ages_per_group=1",
    "generator_share=0.3",
    f"generators.CounterSynth={{recipe='paper', set=['{GRID}', 'epochs=0']}}",
    f"generators.LGAN.set=['{GRID}', 'epochs=0']",
    "predictor={grid={shape=[12,16,12], spacing_mm=12}, widths=[4,8], steps=2, batch_size=6, precision='float32'}",
]


def cohort_of(cohort, folder, people, *, scans=True):
    """The toy cohort's scans, dealt out to `people`: (age, sex, split)."""
    records = []
    (folder / "scans").mkdir(parents=True)
    for index, ((age, sex, split), record) in enumerate(zip(people, itertools.cycle(cohort.index.records))):
        name = f"p{index:03}"
        if scans:
            (folder / "scans" / name).hardlink_to(cohort.folder / "scans" / record.file)
        fields = dict.fromkeys(("name", "person", "fingerprint", "file"), name)
        records.append(record.model_copy(update=fields | {"split": split, "values": {"age": str(age), "sex": sex}}))
    (folder / "cohort.json").write_text(cohort.index.model_copy(update={"records": records}).model_dump_json())
    return Cohort(folder)


def arguments(cohort, out, *words):
    settings = [word for setting in TINY for word in ("--set", setting)]
    return ["equity", str(cohort.folder), "--out", str(out), "--jobs", "1", "--device", "cpu", *settings, *words]


@pytest.fixture(scope="module")
def small(cohort, tmp_path_factory):
    people = [(age, sex, "train") for age in (22, 30, 34, 45, 60, 72) for sex in "FM"]
    people += [(age, sex, "test") for age in (25, 50, 70) for sex in "FM"] + [(40, "F", "val")]
    return cohort_of(cohort, tmp_path_factory.mktemp("small"), people)


@pytest.fixture(scope="module")
def study(small, tmp_path_factory):
    out = tmp_path_factory.mktemp("equity")
    words = ["--design", "missing-men", "missing-older", "collider", "--percent", "0", "--seeds", "1"]
    assert main(arguments(small, out, *words)) == 0
    return Study(small, read_recipe("small", TINY), out)


@pytest.fixture(scope="module")
def planned(cohort, tmp_path_factory):
    """Large enough for every design, and never run."""
    splits = itertools.cycle(["train"] * 4 + ["test"])
    people = [(age, sex, next(splits)) for age in np.linspace(20, 78, 100) for sex in "FM"]
    folder = tmp_path_factory.mktemp("planned")
    return Study(cohort_of(cohort, folder, people, scans=False), read_recipe("small"), folder)


def test_nobody_has_two_roles_and_a_round_of_folds_scores_everyone(planned):
    roles = planned.roles

    def names(people):
        return {person.record.person for person in people}

    women, men = ([p.age for p in roles.generators if p.sex == sex] for sex in "FM")
    assert np.abs(np.subtract(women, men)).max() < 2
    scored = Counter()
    for trial in planned.trials(list(DESIGNS), [25], range(4)):
        training, tested = (names(case.person for case in cases) for cases in planned.cases(trial))
        assert training <= names(roles.pool) - names(roles.generators) - names(roles.test) - tested
        assert not tested & names(roles.generators)
        scored.update(tested if (trial.design, trial.method.name) == ("collider", "ERM") else ())
    assert scored == dict.fromkeys(names(roles.pool), 1) | dict.fromkeys(names(roles.test), 4)


@pytest.mark.parametrize("percent", [0, 10, 25])
def test_each_design_is_as_unfair_as_it_says(planned, percent):
    def training(name):
        return planned.cases(planned.trials([name], [percent], [0])[0])[0]

    for name, is_scarce in {
        "missing-older": lambda person: person.age >= 57,
        "missing-men": lambda person: person.sex == "M",
        "confounded-older": lambda person: person.age >= 57,
        "confounded-younger": lambda person: person.age < 38,
    }.items():
        assert 100 * np.mean([is_scarce(case.person) for case in training(name)]) == pytest.approx(percent, abs=1.5)
    assert np.corrcoef([(case.person.age, case.load) for case in training("confounded-older")], rowvar=False)[0, 1] > 0
    exceptions = [case.load != (case.person.sex == "M" and case.person.age >= 38) for case in training("collider")]
    assert percent / 5 <= 100 * np.mean(exceptions) <= percent


def test_generators_have_one_condition_and_only_their_own_people(study):
    for kind, name in itertools.product(("countersynth", "lgan"), ("age", "sex")):
        card = read_card(study.out / "generators" / f"{kind}-{name}" / "model")
        assert [condition.name for condition in card.conditions] == [name]
        assert card.training_scans == sorted(person.record.fingerprint for person in study.roles.generators)
    assert all(list(study.bank.scans(person)) == [REAL] for person in study.roles.test)


def test_lesions_darken_and_counterfactuals_stand_in_for_the_missing_group(study):
    clean, low, high = study.bank.scans(study.roles.pool[0])[REAL].float().sum((1, 2, 3))
    assert clean >= low > high
    trial = study.trials(["missing-men"], [0], [0])[0]
    cases = study.cases(trial)[0]
    for method, share_of_men in ((Method("ERM"), 0), (Method("ERM", "CounterSynth"), 0.5)):
        learner = Learner(study.bank, DESIGNS["missing-men"], method, cases, 0, torch.device("cpu"))
        epoch = [values for _, values in itertools.islice(learner.examples(), len(learner.top_up))]
        assert np.mean([values["sex"] == "M" for values in epoch]) == share_of_men
        assert {values["age"] for values in epoch} == {case.person.age for case in cases}


def test_a_run_resumes_exactly_and_more_seeds_join_its_report(study, small, tmp_path, capsys):
    out = shutil.copytree(study.out, tmp_path / "out")
    redone, kept = (out / f"predictions/missing-men/0/seed-0-{name}.json" for name in ("erm-countersynth", "erm"))
    before, written = redone.read_bytes(), kept.stat().st_mtime_ns
    redone.unlink()
    words = arguments(small, out, "--design", "missing-men", "--percent", "0", "--seeds", "2")
    assert main(words) == 0
    assert (redone.read_bytes(), kept.stat().st_mtime_ns) == (before, written)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Seeds: 2.", "Seeds: 1.", "CF-Net", "DRO + LGAN", "SIMULATED", "SYNTHETIC"))

    errors, ages = {}, {record.person: record.values for record in small.index.records}
    resumed = Study(small, study.recipe, out)
    for outcome in (resumed.outcome(t) for t in resumed.trials(["missing-men"], [0], [0, 1]) if t.method.name == "ERM"):
        for name, years in zip(outcome.scored, outcome.outputs, strict=True):
            errors.setdefault(name, []).append(abs(years - float(ages[name]["age"])))
    rows = csv.DictReader((out / "subgroups.csv").read_text(encoding="utf-8-sig").splitlines())
    reported = next(float(row["value"]) for row in rows if (row["model"], row["subgroup"]) == ("ERM", "men"))
    assert reported == pytest.approx(
        np.mean([np.mean(its) for name, its in errors.items() if ages[name]["sex"] == "M"])
    )

    assert main([*words, "--set", "predictor.steps=3"]) == 1
    assert "another recipe" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--design", "missing-women"], "no design"),
        (["--design", "missing-men", "--percent", "90"], "men cannot make up 90%"),
        (["--percent", "0", "--set", "age_edges=[38, 39]"], "'age 38 to 39'"),
        (["--set", "generator_share=0.99"], "both they and the predictors"),
        (["--set", "predictor.width=3"], "not valid"),
        (["--seeds", "0"], "1 or more"),
    ],
)
def test_what_cannot_run_is_refused_before_any_work(small, tmp_path, capsys, words, message):
    assert main(arguments(small, tmp_path / "out", *words)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_folder_of_the_users_is_never_cleared(small, tmp_path):
    (tmp_path / "scans").mkdir()
    assert main(arguments(small, tmp_path, "--design", "missing-men", "--percent", "0", "--overwrite")) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["scans"]
    (tmp_path / "experiment.json").write_text("{}")  # another tool's
    assert main(arguments(small, tmp_path, "--design", "missing-men", "--percent", "0", "--overwrite")) == 1
    assert (tmp_path / "scans").is_dir()


def test_group_dro_moves_weight_to_the_worst_group():
    dro, losses, groups = (
        GroupDRO(2, 0.5, torch.device("cpu")),
        torch.tensor([1.0, 1, 1, 3]),
        torch.tensor([0, 0, 0, 1]),
    )
    assert dro(losses, groups) == pytest.approx((np.exp(0.5) + 3 * np.exp(1.5)) / (np.exp(0.5) + np.exp(1.5)))
    assert [dro(losses, groups) for _ in range(10)][-1] == pytest.approx(3, abs=1e-3)


def test_cf_net_unlearns_the_confounder_and_keeps_the_label():
    torch.manual_seed(0)
    labels = (torch.rand(200) < 0.5).float()
    confounder = labels + torch.randn(200)
    inputs = torch.stack([labels - 0.5 + 0.3 * torch.randn(200), confounder], 1)
    weights, adversary = torch.ones(2, 1, requires_grad=True), ConfounderAdversary(1)
    optimiser = torch.optim.Adam([weights, *adversary.parameters()], 0.03)
    for _ in range(100):
        reading, hiding = adversary(inputs @ weights, confounder, labels)
        optimiser.zero_grad()
        (reading + hiding).backward()
        optimiser.step()
    assert weights[1].abs() < 0.15 * weights[0]
