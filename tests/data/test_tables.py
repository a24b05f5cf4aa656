"""Tables as people save them: the same steps as from a clean one, or an error that names the row."""

import re
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import rollcast
from benchmarks import runs
from examples.cold_store.store import history
from rollcast_learner.datasets.loading import load_data, logged_steps
from rollcast_proto.errors import UsageError
from tests.support.inprocess import resolved, settings_for

COLUMNS = tomllib.loads((runs.ROOT / "examples/cold_store/columns.toml").read_text())["columns"]
STORE = "examples.cold_store.store:ColdStore"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header, *rows = history(15)
    return pd.DataFrame(rows, columns=header).astype({"time": "datetime64[s]"})


def resolve(name, env="", algo="iql", **columns):
    columns = {key: own for key, own in (COLUMNS | columns).items() if own is not None}
    return resolved(settings_for(env, "held_out=0", algo=algo, data=str(name), columns=columns))


def loaded(name, *arguments, **columns):
    return load_data(*resolve(name, *arguments, **columns), 0, torch.device("cpu"))


def as_csv(table, edit=lambda text: text, **options):
    with open("t.csv", "w", encoding="utf-8", newline="") as file:  # noqa: PTH123
        file.write(edit(table.to_csv(index=False, lineterminator="\n", **options)))
    return "t.csv"


def as_workbook(table):
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"notes": ["by the night shift"]}).to_excel(book, sheet_name="about")
        table.to_excel(book, sheet_name="log", startrow=3, startcol=1, index=False)
    return "t.xlsx"


def as_folder(table):
    Path("parts").mkdir()
    table[100:].to_csv("parts/a.csv", index=False)
    table[:100][table.columns[::-1]].to_csv("parts/b.csv", index=False, sep="\t")
    return "parts"


FORMS = {
    "shuffled": lambda t: as_csv(t.sample(frac=1, random_state=0)),
    "german": lambda t: as_csv(t, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "american": lambda t: as_csv(t, date_format="%m/%d/%y %I:%M %p"),
    "british": lambda t: as_csv(t, date_format="%a %d/%m/%Y %H:%M:%S"),
    "spelled": lambda t: as_csv(t, date_format="%B %d, %Y %H:%M"),
    "zoned": lambda t: as_csv(t.assign(time=t.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))),
    "quoted commas": lambda t: as_csv(t, decimal=","),
    "capitals": lambda t: as_csv(t, lambda text: text.upper().replace("_", " ").replace(",", " , ")),
    "titled": lambda t: as_csv(t, lambda text: f"\ufeffStore 4; by day, hour and load\n,,,\n\n{text}"),
    "empty rows": lambda t: as_csv(
        t, lambda text: text.replace("\n2024-01-03", "\n\n,,,,,,,,\n \n2024-01-03")
    ),
    "windows": lambda t: as_csv(t, lambda text: text.replace("\n", ",\r\n") + "\r\n"),
    "parquet": lambda t: t.astype({"price": "float32", "day": "str"}).to_parquet("t.parquet") or "t.parquet",
    "workbook": as_workbook,
    "folder": as_folder,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_is_the_clean_one(table, form):
    arrays = {
        "observations": table[COLUMNS["observations"]].to_numpy("float32"),
        "actions": table[["load"]].to_numpy("float32"),
        "rewards": 0.0 - table.cost_eur.to_numpy("float32"),
        "timeouts": table.hour.to_numpy() == 23,
    }
    np.savez("t.npz", **arrays)
    clean = load_data(*resolved(settings_for(STORE, algo="iql", data="t.npz")), 0, torch.device("cpu"))
    name = FORMS[form](table)
    assert loaded(name).sha256 == loaded(name, STORE).sha256 == clean.sha256


def with_cell(table, row, column, value):
    table = table.astype({column: object})
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: with_cell(t, 30, "price", "N/A"), "row 34 lacks price.*columns.missing"),
        (
            lambda t: with_cell(t, 30, "price", "12 ct"),
            "row 34 has '12 ct' under price, which is not a number",
        ),
        (lambda t: with_cell(t, 30, "price", "inf"), "row 34 has 'inf' under price"),
        (lambda t: with_cell(t, 30, "load", 140), "row 34 has 140 under load.*columns.bounds.load"),
        (lambda t: with_cell(t, 30, "day", ""), "row 34 has no value under day"),
        (lambda t: with_cell(t, 30, "time", "soon"), "row 34 has 'soon' under time, which is not a date"),
        (lambda t: with_cell(t, 30, "time", t.time[29]), "row 33 and row 34 have the same time"),
        (lambda t: t.drop(30), "row 33 and row 34 are 2 usual steps apart under time.*columns.gaps"),
        (lambda t: t[:240].assign(time=t.time.dt.strftime("%d/%m/%Y %H:%M")), "row 4 .*columns.day_first"),
        (lambda t: t.rename(columns={"price": "tariff"}), "no column named 'price'.*'tariff'"),
        (lambda t: t.rename(columns={"too_warm": "price"}), "2 columns named 'price'"),
        (lambda t: t[:0], "no rows"),
        (lambda t: t.assign(time=(t.hour + 22) % 24), "seems to pass midnight"),
        (lambda t: t[t.hour < 8].assign(time=(t.time - pd.Timedelta(hours=2)).dt.time), "pass midnight"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_row_and_column(table, change, message):
    with pytest.raises(UsageError, match=message):
        loaded(as_csv(change(table), lambda text: "Title\n" + text.replace("\n", "\n\n", 1)))


def test_no_file_of_a_folder_is_passed_over(table):
    table.to_csv(Path(as_folder(table), "older.csv.gz"))
    with pytest.raises(UsageError, match=r"\.csv and \.gz files"):
        loaded("parts")


def test_marks_that_may_separate_thousands_are_asked_about(table):
    name = as_csv(table.assign(price="1,250"), sep=";", float_format="%.0f")
    with pytest.raises(UsageError, match=r"row 2 has '1,250' under price.*columns.decimal"):
        loaded(name)
    prices = [loaded(name, decimal=mark).buffer.frames_of("seen", 0, np.arange(1))[0, 2] for mark in ",."]
    assert prices == [1.25, 1250]


def test_no_step_leads_across_a_gap_or_a_skipped_row(table):
    name = as_csv(with_cell(table, 30, "price", "").drop(60))
    config, spec = resolve(name, missing="skip", gaps="cut")
    steps = logged_steps(name, config.columns, spec, ["too_warm"])
    hours = steps.frames[0][:, 3]
    assert set(hours[steps.reached()] - hours) == {0, 1} and hours[steps.ends].tolist()[:5] == [
        23,
        5,
        23,
        11,
        23,
    ]
    assert np.flatnonzero(steps.partial).tolist() == list(range(24, 70))
    assert loaded(name, missing="skip", gaps="join").buffer.column("age", np.array([69])) == 22


def test_options_flags_and_large_numbers_keep_their_meaning(table):
    fan, stopped = np.where(table.load > 50, "High", "off"), np.where(table.hour == 9, "TRUE", "")
    name = as_csv(
        table.assign(fan=fan, stopped=stopped, outside_c=table.outside_c + 5e6, gear=table.day % 2 + 1)
    )
    choices = {"fan": ["off", "low", "high"], "gear": [2, 1]}
    seen = ["outside_c", "gear"]
    config, spec = resolve(
        name, observations=seen, actions=["load", "fan"], choices=choices, terminated="stopped"
    )
    assert [(part.name, part.starts) for part in spec.observation] == [("gear", (1,)), ("outside_c", ())]
    run = rollcast.train(config=config.model_dump(include={"columns"}, exclude_defaults=True), **short(name))
    agent = rollcast.load(run)
    steps = logged_steps(name, config.columns, agent.spec, [])
    assert np.array_equal(steps.columns["actions"], np.column_stack([table.load, 2 * (table.load > 50)]))
    assert np.array_equal(steps.columns["terminated"], table.hour == 9) and steps.ends.sum() == 30
    assert np.allclose(steps.frames[1][:, 0] - 5e6, table.outside_c, atol=1e-6)
    assert agent.act({"outside_c": 5e6, "gear": 2})[0].keys() == {"fan", "load"}


def short(data):
    return {"algo": "bc", "data": data, "steps": 200, "debug": True, "progress": False}


def test_rows_with_no_time_column_must_not_look_out_of_order(table):
    assert loaded(as_csv(table), time=None).sha256 == loaded("t.csv").sha256
    with pytest.raises(UsageError, match=r"not in the order of 'time'.*columns.time"):
        loaded(as_csv(table[::-1]), time=None)


def test_without_columns_the_error_has_a_config_to_start_from(table):
    with pytest.raises(UsageError, match="'inside_c', 'outside_c'") as refusal:
        resolved(settings_for("", algo="bc", data=as_csv(table, lambda text: "Title\n" + text, sep=";")))
    guess = tomllib.loads(re.split("\n\n", str(refusal.value))[1])["columns"]
    assert guess["time"] == "time" and guess["reward"] == "-cost_eur" and "price" in guess["observations"]


def test_a_dataframe_trains_as_its_file_does_and_a_later_run_keeps_the_columns(table):
    of_file = rollcast.train(config={"columns": COLUMNS}, **short(as_csv(table)))
    of_frame = rollcast.train(config={"columns": COLUMNS}, **short(table.set_index("time")[::-1]))
    assert of_frame.summary["weights_sha256"] == of_file.summary["weights_sha256"]
    assert rollcast.train(init_from=of_frame, **short("t.csv")).summary["status"] == "finished"
    swapped = {"columns": {"observations": COLUMNS["observations"][::-1]}}
    with pytest.raises(UsageError, match="Keep that order"):
        rollcast.train(init_from=of_frame, config=swapped, **short("t.csv"))


def test_hdf5_as_d4rl_writes_it_and_a_folder_of_such_files(table):
    def spelled(name):
        return load_data(*resolved(settings_for(STORE, algo="iql", data=name)), 0, torch.device("cpu")).sha256

    def write(name, rows):
        with h5py.File(name, "w") as file:
            file["observations"], file["actions"] = (
                rows[COLUMNS["observations"]].to_numpy("f"),
                rows[["load"]],
            )
            file["rewards"], file["infos/qpos"], file["metadata/algorithm"] = (
                0 - rows.cost_eur,
                rows.day,
                "SAC",
            )
            file["terminals"], file["timeouts"] = (
                rows.hour < 0,
                (rows.hour == 23) & (rows.index < rows.index[-1]),
            )

    Path("parts").mkdir()
    for name, rows in {"t.hdf5": table, "parts/1.h5": table[:48], "parts/2.h5": table[48:]}.items():
        write(name, rows)
    assert spelled("t.hdf5") == spelled("parts") == loaded(as_csv(table)).sha256


@pytest.mark.parametrize("algo", ["bc", "iql"])
def test_with_no_env_held_out_episodes_choose_the_best_policy(table, local, algo):
    settings = "steps=1200", "policy.hidden=[64,64]", f"{algo}.batch=64", f"{algo}.lr=3e-3"
    run = local("", *settings, algo=algo, data=as_csv(table), columns=COLUMNS)
    days = [
        set(own.frames_of("seen", 0, np.arange(len(own)))[:, 1])
        for own in (run.algorithm.dataset, run.algorithm.held_out)
    ]
    assert len(run.algorithm.held_out) == 48 and len(run.algorithm.dataset) == 312 and not days[0] & days[1]
    run.finish(9)
    type(run)(run.out, "", *settings, algo=algo, data="t.csv", columns=COLUMNS).finish()
    rows = runs.rows(run.out / "progress.csv")
    least = min(rows, key=lambda row: float(row["held_out_loss"]))
    assert rollcast.load(run.out, "best").steps == int(least["steps"]) < 1200
