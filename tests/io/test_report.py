import shutil
from io import BytesIO

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import tissuevi as tvi
from tissuevi.cli import main

MARKUP = '</script><img src="x" onerror="console.error(1)">{{7*7}}'


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    """Opens a file, and fails the test if the page logs anything or asks for anything."""
    page, complaints = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)

    def open_file(path):
        own = (path.as_uri(), "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(own) or complaints.append(r.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#map[data-paints]")
        return page

    yield open_file
    page.close()
    assert complaints == []


@pytest.fixture(scope="module")
def analysed():
    study = tvi.datasets.synthetic_study(4, 400, 80, 3, depth=400)
    study.obs["section"] = study.obs["section"].cat.rename_categories({"s2": MARKUP})
    study.obs["patient"] = study.obs["section"]
    study.var_names = [f"{MARKUP}{number}" for number in range(80)]
    model = tvi.tl.spatial_domains(study, 3, batch_key="section")
    model.rename_domains({"1": MARKUP})
    model.annotate()
    tvi.tl.gene_patterns(study, sample_key="section")
    tvi.tl.compare_conditions(study, "condition")
    return study, model


@pytest.fixture
def page(analysed, opened, tmp_path):
    tvi.io.write_report(analysed[0], tmp_path / "report.html", title=MARKUP)
    return opened(tmp_path / "report.html")


def repainted(page, action):
    before = page.get_attribute("#map", "data-paints")
    action()
    page.wait_for_selector(f"#map:not([data-paints='{before}'])")


def screen(page):
    return plt.imread(BytesIO(page.locator("#map").screenshot()))[..., :3]


def where(page, color):
    """The page's x and y of every pixel of that colour."""
    rgb = np.array(list(bytes.fromhex(color[1:]))) / 255
    box = page.locator("#map").bounding_box()
    return np.argwhere(np.abs(screen(page) - rgb).max(axis=2) < 0.01)[:, ::-1] + [
        box["x"],
        box["y"],
    ]


def test_the_map_shows_each_section_in_the_plots_colours_and_the_right_way_up(analysed, page):
    study, _ = analysed
    repainted(page, lambda: page.select_option("#section", "1"))
    own, colors = study[study.obs["section"] == MARKUP], study.uns["spatial_domain_colors"]
    pixels = [where(page, color) for color in colors]
    shares = (
        own.obs["spatial_domain"]
        .value_counts(normalize=True)
        .reindex(study.obs["spatial_domain"].cat.categories, fill_value=0)
    )
    np.testing.assert_allclose(
        np.array(list(map(len, pixels))) / sum(map(len, pixels)), shares, atol=0.02
    )
    code = int(shares.argmax())

    def standardised(points, among):
        return (points.mean(axis=0) - among.mean(axis=0)) / among.std(axis=0)

    points = np.asarray(own.obsm["spatial"])
    expected = standardised(points[own.obs["spatial_domain"] == shares.index[code]], points)
    np.testing.assert_allclose(standardised(pixels[code], np.vstack(pixels)), expected, atol=0.1)

    repainted(page, page.locator("#legend [type=checkbox]").nth(code).uncheck)
    assert len(where(page, colors[code])) == 0
    repainted(page, page.locator("#toggle").click)
    page.fill("#opacity", "0.5")
    assert (
        len(where(page, to_hex((np.array(list(bytes.fromhex(colors[code][1:]))) / 255 + 1) / 2)))
        > 1000
    )


def test_zooming_and_panning_move_the_spots(analysed, page):
    color = analysed[0].uns["spatial_domain_colors"][0]
    repainted(page, page.locator(".leaflet-control-zoom-out").click)
    small = where(page, color)
    page.mouse.move(500, 400)
    page.mouse.down()
    page.mouse.move(600, 450, steps=4)
    page.wait_for_timeout(200)
    repainted(page, page.mouse.up)
    page.mouse.move(0, 0)
    np.testing.assert_allclose(
        where(page, color).mean(axis=0) - small.mean(axis=0), [100, 50], atol=15
    )


def test_hovering_gives_a_markers_raw_count_and_names_stay_text(analysed, page):
    study, _ = analysed
    assert page.inner_text("h1") == page.title() == MARKUP
    assert page.locator("img[src=x]").count() == 0
    marker = page.locator("#domains button").first
    repainted(page, lambda: page.select_option("#section", "1"))
    repainted(page, marker.click)
    own = study[study.obs["section"] == MARKUP]
    box, points = page.locator("#map").bounding_box(), np.asarray(own.obsm["spatial"])
    # The section's box is its spots and two spacings, fitted to the map less its padding.
    zoom = (box["height"] - 2 - 16) / (np.ptp(points[:, 1]) + 400)
    centre = np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])
    counts = own[:, marker.inner_text()].X.toarray()[:, 0]
    for spot in np.argsort(counts)[[0, 200, 380]]:
        page.mouse.move(
            *(centre + zoom * (points[spot] - np.quantile(points, [0, 1], axis=0).mean(axis=0)))
        )
        expected = [
            MARKUP,
            f"Domain {own.obs['spatial_domain'].iloc[spot]}",
            f"counts: {counts[spot]}",
        ]
        assert page.inner_text(".hover").split("\n") == expected


def test_every_layer_draws_and_the_tables_hold_the_results(analysed, page):
    study, model = analysed
    names, pictures = page.locator("#layer option").all_inner_texts(), set()
    assert names[:4] == ["Domain", "Confidence", "Depth", "Module 0"]
    for index in range(1, 5):
        repainted(page, lambda index=index: page.select_option("#layer", index=index))
        pictures.add(screen(page).tobytes())
    assert len(pictures) == 4
    cells = [page.locator(f"#domains td:nth-child({n})").all_inner_texts() for n in (2, 4)]
    assert [int(size.replace(",", "")) for size in cells[0]] == study.obs[
        "spatial_domain"
    ].value_counts(sort=False).tolist()
    np.testing.assert_allclose(list(map(float, cells[1])), model.get_reproducibility(), atol=0.006)
    assert page.locator("#comparison tr").count() == 4
    assert page.locator("#modules tr").count() == 1 + study.var["spatial_module"].nunique()
    methods = page.inner_text("#methods")
    for fact in ("3 domains", "Their number was given", "Effects of section", "Sarkar", "F test"):
        assert fact in methods


def test_typed_names_come_back_through_the_class_and_the_command(tissue, opened, tmp_path):
    tissue.write_h5ad(tmp_path / "in.h5ad")
    command = [
        "domains",
        str(tmp_path / "in.h5ad"),
        "--out",
        str(tmp_path / "out"),
        "--n-domains=3",
    ]
    main(command)
    page, typed = opened(tmp_path / "out/report.html"), ['=rim, "outer"', "Größe"]
    for number, name in enumerate(typed):
        page.locator("#legend [type=text]").nth(number).fill(name)
    assert page.locator("#domains [data-name]").all_inner_texts() == [*typed, "2"]
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(names := tmp_path / "names.csv")
    assert pd.read_csv(names)["name"][0] == "'" + typed[0]
    model = tvi.GAAEST.load(tmp_path / "out/domains_model", tissue)
    model.rename_domains(names)
    assert model.predict().cat.categories.tolist() == [*typed, "2"]
    main([*command, "--overwrite", "--names", str(names)])
    assert (
        tvi.io.read(tmp_path / "out/domains.h5ad").obs["spatial_domain"].tolist()
        == model.predict().tolist()
    )


def test_the_image_lies_under_its_spots(tissue, opened, tmp_path):
    image, scale = np.ones((300, 300, 3)), 0.1
    tissue.obsm["spatial"] += 400
    x, y = (scale * tissue.obsm["spatial"][tissue.obs["domain"] == "nucleus"]).astype(int).T
    for column, row in zip(x, y, strict=True):
        image[row - 5 : row + 6, column - 5 : column + 6] = 0
    library = {"images": {"lowres": image}, "scalefactors": {"tissue_lowres_scalef": scale}}
    tissue.uns["spatial"] = {"slide": library}
    tvi.io.write_report(tissue, tmp_path / "report.html", key="domain")
    page = opened(tmp_path / "report.html")
    assert "were not checked" in page.inner_text("#checks")
    page.fill("#opacity", "1")
    spots = where(
        page, tissue.uns["domain_colors"][tissue.obs["domain"].cat.categories.get_loc("nucleus")]
    )
    page.fill("#opacity", "0")
    np.testing.assert_allclose(
        np.median(where(page, "#000000"), axis=0), np.median(spots, axis=0), atol=8
    )


def test_the_methods_follow_the_run_and_never_describe_other_labels(tissue, train_gaaest, tmp_path):
    def report(**options):
        tvi.io.write_report(tissue, tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text("utf-8")

    model = train_gaaest(tissue)
    with pytest.raises(KeyError, match="spatial_domain"):
        report()
    model.learn_domains(tissue.obs["domain"][::5])
    assert "3 domains were learned from 80 marked spots" in report(model=model)
    model.find_domains(3, method="gmm")
    model.annotate()
    assert "one shared covariance" in (text := report())
    assert "learned from" not in text
    tissue.obs["spatial_domain"] = np.arange(400) % 2
    assert "GAAEST" not in report() + report(model=model)
