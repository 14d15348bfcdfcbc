"""Files as people save them, and how their rows reach the sites."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import contents, load, settled

import sealfed
from sealfed import Config, DataError
from sealfed.data.readers import sources

ROWS = (
    "x,dose,sex,label,site\n1,0.5,f,no,a\n2,1200.5,m,yes,a\n3,,f,no,b\n4,2.25,m,yes,b\n5,1,f,no,b\n"
)
GERMAN = ROWS.replace(",", ";").replace(".", ",")
# x, dose, whether the dose is missing, f and m.
EXPECTED = {
    "a": [([1, 0.5, 0, 1, 0], "no"), ([2, 1200.5, 0, 0, 1], "yes")],
    "b": [([3, None, 1, 1, 0], "no"), ([4, 2.25, 0, 0, 1], "yes"), ([5, 1, 0, 1, 0], "no")],
}


def saved(folder, text, name="rows.csv", encoding="utf-8"):
    (folder / name).write_text(text, encoding=encoding, newline="")
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        "\n" + ROWS.replace("a\n", "a\n\n") + ",,,,\n  \n",
        ROWS.replace(",", " , "),
        ROWS.replace("\n", ",\n"),
        ROWS.replace("a\n", "a,\n").replace("b\n", "b,\n"),
        "".join(f"{n or ''},{line}" for n, line in enumerate(ROWS.splitlines(True))),
        "Ward report, by site\nMade on 3 May\n\n" + ROWS + "\nSource: the wards\n",
        "Site,,,,\n" + ROWS + "Total,1204.25,,,\n",
        ROWS.replace("a\n3", "a\n" + ROWS.splitlines()[0] + "\n3"),
        ROWS.replace("sex,label,site", "Sex,LABEL,Site").replace("5,1,f,no", "5,1,F,No"),
        ROWS.replace("5,1,f,no", "5,1,\uff46,no."),
        ROWS.replace("3,,", "3,N/A,"),
        ROWS.replace("3,,", "3,?,").replace("1200.5", '"1,200.5"'),
        ROWS.replace(",", "\t"),
        ROWS.replace(",", "|"),
        "sep=;\n" + ROWS.replace(",", ";"),
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\xa0200"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(";")) for line in GERMAN.split()),
    ],
)
def test_a_table_saved_in_any_usual_way(tmp_path, text):
    assert contents(load(saved(tmp_path, text), site="site")) == EXPECTED


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "jsonl", "json", "tsv"])
def test_a_table_in_any_format(tmp_path, kind):
    table, path = pd.read_csv(saved(tmp_path, ROWS)), tmp_path / f"rows.{kind}"
    if kind == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"Read me": ["first"]}).to_excel(book, sheet_name="Notes")
            table.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    elif kind == "parquet":
        table.astype({"sex": "category"}).set_index("site").to_parquet(path)
    elif kind == "tsv":
        table.to_csv(path, sep="\t", quoting=2, index=False)
    else:
        table.to_json(path, orient="records", lines=kind == "jsonl")
    assert contents(load(path, site="site")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS.replace("label", "lable"), 'no column "label". Did you mean "lable"'),
        (ROWS.split("\n", 1)[1], "give the names in data.columns"),
        (ROWS.replace("3,,", "n/k,,"), 'row 4: column "x" holds "n/k"'),
        (ROWS.replace("3,,", "inf,,"), 'row 4: column "x" holds "inf"'),
        (ROWS.replace(",0.5", ",5%").replace(",2.25", ",$2"), 'row 2: column "dose" holds "5%"'),
        ("x;label;site\n1,200;0;a\n3;1;b\n", 'row 2, column "x" holds "1,200".*data.decimal'),
        ("x;label;site\n1.200;0;a\n3;1;b\n", "data.decimal"),
        (ROWS.replace("3,,", "3,"), "row 4 has 4 cell"),
        (ROWS.replace("3,,", "3,1,5,"), "row 4 has 6 cell"),
        (ROWS.replace("a\n3", "a\nstray\n3"), "row 4 has 1 cell"),
        (ROWS.replace("2.25", '"2.25'), "row 5 has 2 cell"),
        (ROWS.replace("4,2", '"4,2'), "row 5 has 1 cell"),
        (ROWS.replace("yes,b", 'yes,"b'), "never closed"),
        (ROWS.replace("no,b", "no,B"), 'both "B" and "b"'),
        (ROWS.replace("no", "Aa").replace("yes", "AA"), 'both "AA" and "Aa"'),
        (ROWS.replace("no", "yes"), "has 1 different value"),
        (ROWS.replace(",a", ",b"), "names 1 site"),
        (ROWS.replace("dose", ""), "column 2 has no name"),
        (ROWS.replace("dose", "label"), 'two columns named "label"'),
        (ROWS.splitlines()[0], "has no rows"),
        ("", "is empty"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        load(saved(tmp_path, text), site="site")


def test_settings_settle_what_a_file_cannot(tmp_path):
    path = saved(tmp_path, "1.200;sí;a\n3;no;b\n", "rows.data", "cp1252")
    names = {"site": "site", "columns": ["x", "label", "site"]}
    with pytest.raises(DataError, match=r"data\.encoding"):
        load(path, **names)
    for mark, value in ((",", 1200), (".", 1.2)):
        study = load(path, **names, decimal=mark, encoding="cp1252")
        assert contents(study) == {"a": [([value], "sí")], "b": [([3], "no")]}


def test_a_row_that_looks_a_little_like_the_given_names_is_a_row(tmp_path):
    path = saved(tmp_path, "x,y,z,0,north\na,b,c,1,south\n")
    study = load(
        path,
        min_category_rows=1,
        categories=["a", "b", "c"],
        columns=["a", "b", "c", "label", "site"],
        site="site",
    )
    assert [len(site.train) for site in study.sites.values()] == [1, 1]


def test_a_sites_own_column_names(tmp_path):
    path = saved(tmp_path, ROWS.replace("dose,sex,label", "Dosis,sex,Befund"))
    study = load(path, site="site", rename={"dosis": "dose", "Befund": "label"})
    assert (contents(study), study.schema.features) == (EXPECTED, ["x", "dose", "sex"])


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "rows.csv").open("wb") as file:
        file.truncate(sources.LARGEST_FILE + 1)
    with pytest.raises(DataError, match="the limit is 2,147,483,648"):
        load(tmp_path / "rows.csv")


def test_site_names_stay_text_and_numeric_labels_sort_as_numbers(tmp_path):
    rows = "x,label,site\n1,10,007\n2,9,NA\n3,9.0,Zo\xeb\n4,9,Zoe\u0308\n"
    study = load(saved(tmp_path, rows), site="site")
    assert study.schema.labels == ["9", "10"]
    assert {name: len(site.train) for name, site in study.sites.items()} == {
        "007": 1,
        "NA": 1,
        "Zo\xeb": 2,
    }


@pytest.mark.parametrize("path", [".", "*.*sv"])
def test_one_site_per_file_each_saved_in_its_own_way(tmp_path, path):
    folder = tmp_path / "odd [name]"
    folder.mkdir()
    saved(folder, "x,y,label\n1,2,0\n", "north.csv")
    saved(folder, "Label\tY\tX\n1\t4\t3,5\n", "south.tsv")
    saved(folder, "Notes", "README.txt")
    study = settled(Config.load(saved(folder, f'data.path = "{path}"', "study.toml")))
    assert contents(study) == {"north": [([1, 2], "0")], "south": [([3.5, 4], "1")]}


def test_rows_that_are_left_out_are_counted(tmp_path):
    owners = ["small"] * 5 + ["large"] * 22 + ["middle"] * 10 + [None]
    labels = ["?", "", *"01" * 18][::-1]
    labels[5], labels[6], labels[-2:] = "NA", None, "01"
    pd.DataFrame({"x": range(38), "label": labels, "site": owners}).to_parquet(
        tmp_path / "a.parquet"
    )
    data = {"path": tmp_path / "a.parquet", "site": "site", "sites": 2}
    account = sealfed.run({"rounds": 1, "data": data}).summary["data"]
    assert account["left_out"] == {"no label": 2, "no site": 1, "not of the largest sites": 5}
    assert (account["train"], account["test"]) == (24, 6)


@pytest.mark.parametrize("sites", [{"site": "site"}, {"split": "iid", "sites": 3}], ids=str)
def test_a_patient_is_on_one_side_only_even_across_sites(tmp_path, sites):
    patients = np.arange(300) // 5
    table = {"x": patients, "who": patients, "site": np.arange(300) % 3, "label": patients % 2}
    pd.DataFrame(table).to_csv(tmp_path / "rows.csv", index=False)
    study = load(tmp_path / "rows.csv", **sites, group="who", features="x", test_share=0.3)
    train, test = (
        [row[0] for rows in contents(study, part).values() for row, _ in rows]
        for part in ("train", "test")
    )
    assert not set(train) & set(test)
    assert len(train) + len(test) == 300
    assert 40 < len(test) < 140


def test_a_given_test_set(tmp_path):
    train = saved(tmp_path, ROWS, "train.csv")
    test = saved(
        tmp_path, "site,label,x,dose,sex\nb,no,7,1,x\nb,new,8,1,f\nc,no,9,1,f\n", "test.csv"
    )
    study = load(train, site="site", test=test, test_share=0.5)
    assert contents(study) == EXPECTED
    assert contents(study, "test") == {"a": [], "b": [([7, 1, 0, 0, 0], "no")]}
    assert study.schema.labels == ["no", "yes"]
    pooled = load(train, split="iid", sites=2, test=test, ignore="site")
    assert [len(site.test) for site in pooled.sites.values()] == [2, 0]
    with pytest.raises(DataError, match="splits and not sites"):
        load(tmp_path)


@pytest.mark.parametrize(("split", "uneven"), [("iid", False), ("dirichlet", True)])
def test_splits_deal_out_every_row(split, uneven):
    sites = load("sklearn://digits", split=split, sites=6).sites
    counts = np.array([site.train.targets().bincount(minlength=10) for site in sites.values()])
    assert counts.sum() == 1797
    assert (counts.std() > 15) == uneven


def test_a_data_set_in_the_hubs_layout(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/name").mkdir(parents=True)
    table = pd.read_csv(saved(tmp_path, ROWS))
    table.to_parquet("owner/name/train.parquet")
    table[:1].to_parquet("owner/name/validation.parquet")
    study = load("hf://owner/name", site="site", test="hf://owner/name@validation")
    assert contents(study) == EXPECTED
    assert contents(study, "test")["a"] == EXPECTED["a"][:1]
    with pytest.raises(DataError, match="hf://owner/absent cannot be loaded"):
        load("hf://owner/absent", site="site")


def test_tweets_in_leafs_layout_and_without_a_header_are_read_alike(tmp_path):
    tweets = {"u1": ["Good day!", "so BAD"], "u2": ["good, good", "bad"]}
    leaf = {
        user: {"x": [["1", "day", "q", user, text, "training"] for text in texts], "y": [4, 0]}
        for user, texts in tweets.items()
    }
    saved(tmp_path, json.dumps({"users": [*leaf], "user_data": leaf}), "leaf.json")
    lines = (
        f'{y},{user},"{x[4]}"\n' for user in leaf for x, y in zip(*leaf[user].values(), strict=True)
    )
    bare = load(saved(tmp_path, "".join(lines)), columns=["label", "user", "text"], site="user")
    found = contents(load(tmp_path / "leaf.json"))
    assert {u: [(x, str(y)) for x, y in rows] for u, rows in found.items()} == contents(bare)
    good, comma, again, padding = next(x for x, y in found["u2"] if y == 4)[:4]
    assert good == again != comma != padding == 0
    assert (bare.config.model.name, bare.config.train.optimizer) == ("lstm", "adamw")
