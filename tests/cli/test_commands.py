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
