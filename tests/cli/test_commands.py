import os
import re
import signal
import subprocess
import sys

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import tissuevi as tvi
from tissuevi.cli import main


@pytest.fixture
def source(tissue, tmp_path):
    tissue.obs["in_tissue"] = (np.arange(400) >= 4).astype(int)
    tissue.obs_names = [*tissue.obs_names[:-1], "=1+1"]
    tissue.write_h5ad(tmp_path / "section.h5ad")
    return str(tmp_path / "section.h5ad")


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["demo"])
    domains, modules = map(float, re.findall(r"ARI (\S+)", capsys.readouterr().out))
    out = tmp_path / "tissuevi-demo"
    adata = ad.read_h5ad(out / "domains.h5ad")
    scores = tvi.tl.domain_metrics(adata, reference_key="domain")
    assert domains == pytest.approx(scores["ARI"], abs=1e-3)
    assert min(domains, modules) > 0.75
    labels = tvi.GAAEST.load(out / "domains_model", adata).predict()
    assert labels.tolist() == adata.obs["spatial_domain"].tolist()
    assert all(plt.imread(out / f"{name}.png").std() > 0.1 for name in ("domains", "genes"))


def test_both_commands_share_a_folder_and_overwrite_only_when_told(source, tmp_path, capsys):
    out = tmp_path / "new" / "out"
    command = ["domains", source, "--out", str(out), "--n-domains"]
    main([*command, "3"])
    assert "Dropped 4 spots" in capsys.readouterr().out
    main(["genes", source, "--out", str(out)])
    assert pd.read_csv(out / "genes.csv")["score"].is_monotonic_decreasing
    with pytest.raises(SystemExit, match="--overwrite"):
        main([*command, "2"])
    assert pd.read_csv(out / "domains.csv")["spatial_domain"].nunique() == 3
    main([*command, "2", "--overwrite"])
    table = pd.read_csv(out / "domains.csv")
    assert table["spatial_domain"].nunique() == 2
    assert table["Barcode"].iloc[-1] == "'=1+1"


def test_the_input_is_never_replaced(tissue, tmp_path):
    tissue.write_h5ad(tmp_path / "domains.h5ad")
    with pytest.raises(SystemExit, match="replace the input"):
        main(["domains", str(tmp_path / "domains.h5ad"), "--out", str(tmp_path), "--overwrite"])


def test_a_mistake_gives_one_message_and_no_files(source, tmp_path):
    out = ["--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match="tissuevi: --layer 'raw' is not in"):
        main(["domains", source, *out, "--layer", "raw"])
    with pytest.raises(SystemExit, match=r"not a readable \.h5ad"):
        main(["genes", __file__, *out])
    assert [path.name for path in tmp_path.iterdir()] == ["section.h5ad"]


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-c", "import tissuevi.cli as c; c.main(['-h'])"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "domains" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr


def test_an_interrupted_run_leaves_the_earlier_output_whole(source, tmp_path, monkeypatch):
    command = ["domains", source, "--out", str(tmp_path / "out"), "--overwrite", "--n-domains"]
    main([*command, "3"])

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    monkeypatch.setattr(tvi.GAAEST, "save", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="130"):
        main([*command, "2"])
    assert files() == before


def test_a_study_keeps_its_columns_and_a_new_run_leaves_no_old_files(tissue, tmp_path):
    paths = [tmp_path / f"{name}.h5ad" for name in ("切片" * 30, "B", "b")]
    for path, patient in zip(paths, (7, 7, "7b"), strict=True):
        tissue.obs["patient"] = patient
        tissue.write_h5ad(path)
    out = ["--out", str(tmp_path / "out"), "--n-domains=3", "--overwrite"]
    main(["domains", *map(str, paths), *out, "--sample-key=patient"])
    obs = ad.read_h5ad(tmp_path / "out/domains.h5ad").obs
    assert obs["patient"].tolist() == ["7"] * 800 + ["7b"] * 400
    assert obs["section"].nunique() == 3
    assert len({path.name.lower() for path in (tmp_path / "out/domains_by_section").iterdir()}) == 3
    main(["domains", str(paths[1]), *out])
    assert not (tmp_path / "out/domains_by_section").exists()


def test_a_run_that_finishes_second_does_not_mix_its_files_in(source, tmp_path, monkeypatch):
    save, rival = tvi.GAAEST.save, tmp_path / "out/domains.csv"
    rival.parent.mkdir()
    monkeypatch.setattr(tvi.GAAEST, "save", lambda *args: (save(*args), rival.touch()))
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["domains", source, "--out", str(rival.parent), "--n-domains=3"])
    assert list(rival.parent.iterdir()) == [rival]


FULL_DISK = """
import resource, signal, sys, torch, tissuevi.cli
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
try:
    tissuevi.cli.main(sys.argv[1:])
finally:
    print("threads:", torch.get_num_threads())
"""


def test_a_full_disk_gives_a_message_and_the_limit_on_threads_holds(tissue, tmp_path):
    tissue.layers["large"] = np.random.default_rng(0).random(tissue.shape)
    tissue.layers["larger"] = tissue.layers["large"] + 1
    tissue.write_h5ad(tmp_path / "in.h5ad")
    done = subprocess.run(
        [sys.executable, "-B", "-c", FULL_DISK, "domains", "in.h5ad", "--out=out", "--n-domains=3"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("tissuevi: ")
    assert "Traceback" not in done.stderr
    assert "threads: 1" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5ad"]


def test_the_commands_share_a_report_only_of_the_same_spots(source, planted, tmp_path):
    out, report = ["--out", str(tmp_path / "out"), "--overwrite"], tmp_path / "out/report.html"
    main(["domains", source, *out, "--n-domains=3"])
    before = report.read_text("utf-8")
    planted.write_h5ad(tmp_path / "other.h5ad")
    main(["genes", str(tmp_path / "other.h5ad"), *out])
    assert report.read_text("utf-8") == before
    assert 'id="modules"' in (tmp_path / "out/genes_report.html").read_text("utf-8")
    main(["genes", source, *out])
    assert 'id="modules"' not in before
    assert all(f'id="{part}"' in report.read_text("utf-8") for part in ("domains", "modules"))
    assert not (tmp_path / "out/genes_report.html").exists()


def test_a_backed_run_gives_the_same_files(tissue, tmp_path):
    tissue.layers["other"] = tissue.X * 2
    tissue.write_h5ad(path := tmp_path / "in.h5ad")
    for name, flags in (("loaded", []), ("backed", ["--backed"])):
        main(
            [
                "domains",
                str(path),
                "--out",
                str(tmp_path / name),
                "--n-domains=3",
                "--outlines",
                *flags,
            ]
        )
    for name in ("domains.csv", "domains_markers.csv", "domains.geojson"):
        assert (tmp_path / "backed" / name).read_text() == (tmp_path / "loaded" / name).read_text()
    written = ad.read_h5ad(tmp_path / "backed/domains.h5ad")
    assert (written.X != tissue.X).nnz == (written.layers["other"] != 2 * tissue.X).nnz == 0
    outlined = tvi.io.read_labels(written, tmp_path / "backed/domains.geojson")
    assert outlined.tolist() == written.obs["spatial_domain"].tolist()
