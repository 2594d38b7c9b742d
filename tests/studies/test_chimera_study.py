import numpy as np
import pytest
from safetensors.torch import save_file

import samebits as sb
from samebits import demo
from samebits.studies.chimera_study import study_chimeras
from samebits.studies.subjects import Data, cifar_network

ON = ["eager", "openblas"]


def test_the_quick_study_resumes_and_fills_every_table(tmp_path):
    part = study_chimeras(tmp_path, on=ON, scale="quick", only=["figure 5 lattice"])
    assert ([row.rate.count for row in part.rows], part.pieces_left > 0) == ([2, 2], True)
    whole = study_chimeras(tmp_path, on=ON, scale="quick")
    assert (whole.rows[:2], whole.pieces_left) == (part.rows, 0)
    assert {row.table for row in whole.rows} == {"Figure 5", "Table 2", "Ablation", "Figure 6", "Table 3", "Appendix A"}


def test_figures_from_other_settings_are_never_mixed(tmp_path):
    study_chimeras(tmp_path, on=ON, scale="quick", measure=False)
    with pytest.raises(sb.UsageError, match="another seed"):
        study_chimeras(tmp_path, on=ON, scale="quick", seed=1)
    save_file(demo.network().state_dict(), tmp_path / "other.safetensors")
    with pytest.raises(sb.UsageError, match="another fashion model"):
        study_chimeras(tmp_path, Data(fashion_weights=tmp_path / "other.safetensors"), ON, scale="quick")


def test_the_networks_are_the_papers():
    sizes = [sum(np.prod(each.shape) for each in build().parameters()) for build in (demo.network, cifar_network)]
    assert sizes == [101_770, 1_076_874]
