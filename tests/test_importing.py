"""Checkpoints in the authors' layout, written by torchvision's networks and none of our code."""

import json
import os
import pickle
import zipfile

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from torch import nn

from experiments.datasets.phantom import write_video
from ucvme import UserError, load
from ucvme.importing import import_checkpoint


def their_network(make, sample):
    net = make()
    net.fc_m, net.fc_v = (nn.Linear(net.fc.in_features, 1) for _ in range(2))
    net.fc = nn.Identity()
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.2, 0.6)
    with torch.no_grad():
        net(sample)  # BatchNorm gets statistics of its own
    return net.eval()


def save_as_they_do(nets, path):
    first, second = (nn.DataParallel(net).state_dict() for net in nets)
    saved = {"epoch": 29, "state_dict": first, "state_dict_1": second, "r2": np.float64(0.58)}
    saved["opt_dict"] = torch.optim.Adam(nets[0].parameters()).state_dict()
    saved |= {"np_rndstate": np.random.get_state(), "trch_rndstate": torch.get_rng_state()}
    torch.save(saved, path)


@torch.no_grad()
def their_outputs(nets, x):
    """The means and the log-variances, each [networks, batch], with dropout off."""
    features = [net(x) for net in nets]
    outputs = [torch.cat([n.fc_m(h), n.fc_v(h)], 1) for n, h in zip(nets, features, strict=True)]
    return torch.stack(outputs).permute(2, 0, 1).numpy()


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("faces"), np.random.default_rng(0)
    for number in range(3):
        patches = rng.integers(0, 256, (5, 5, 3), np.uint8)
        cv2.imwrite(str(folder / f"{number}.png"), cv2.resize(patches, (200, 200)))
    torch.manual_seed(0)
    sample = their_faces(folder, [0.5] * 3, [0.25] * 3)
    nets = [their_network(torchvision.models.resnet50, sample) for _ in range(2)]
    save_as_they_do(nets, folder / "best.pt")
    table = pd.DataFrame({"photo": [f"{number}.png" for number in range(3)], "age": [25, 40, 55]})
    table.to_csv(folder / "faces.csv", index=False)
    return folder, nets


def their_faces(folder, mean, deviation):
    """They read with OpenCV, so in BGR, and on a scale of 0 to 255."""
    bgr = np.stack([cv2.imread(str(path)) for path in sorted(folder.glob("*.png"))])
    x = (bgr - 255 * np.array(mean[::-1])) / (255 * np.array(deviation[::-1]))
    return torch.tensor(x, dtype=torch.float32).permute(0, 3, 1, 2)


def test_an_age_checkpoint_predicts_the_same_and_claims_no_interval(faces, tmp_path, ucvme):
    folder, nets = faces
    import_checkpoint(folder / "best.pt", run := tmp_path / "run")
    ucvme("predict", run, folder / "faces.csv", "--out", tmp_path / "predicted.csv")
    predicted, spec = pd.read_csv(tmp_path / "predicted.csv"), load(run).record.inputs
    means, log_variances = their_outputs(nets, their_faces(folder, spec.mean, spec.deviation))
    ages = 35 + 11 * means.mean(0)
    assert np.ptp(ages) > 0.01
    np.testing.assert_allclose(predicted["prediction"], ages, rtol=0, atol=1e-4)
    deviation = 11 * np.exp(log_variances).mean(0) ** 0.5
    np.testing.assert_allclose(predicted["aleatoric_std"], deviation, rtol=1e-4)
    assert predicted[["lower", "upper"]].isna().all(axis=None)

    scores = json.loads(ucvme("evaluate", run, folder / "faces.csv").out)
    assert scores["mae"] == pytest.approx(np.abs(ages - [25, 40, 55]).mean(), abs=1e-4)
    assert scores["coverage"] is None
    with pytest.raises(UserError, match="already holds a run"):
        import_checkpoint(folder / "best.pt", run)


def test_a_file_of_numpy_1_takes_the_users_own_scaling(faces, tmp_path):
    folder, nets = faces
    with zipfile.ZipFile(folder / "best.pt") as new, zipfile.ZipFile(tmp_path / "1.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"cnumpy._core.", b"cnumpy.core."))
    mean, deviation = [0.6, 0.5, 0.3], [0.2, 0.3, 0.4]
    import_checkpoint(tmp_path / "1.pt", tmp_path / "run", "years", mean, deviation, 0, 2)
    expected = 2 * their_outputs(nets, their_faces(folder, mean, deviation))[0].mean(0)
    table = pd.read_csv(folder / "faces.csv").assign(years=expected)
    assert load(tmp_path / "run").evaluate(table, folder)["mae"] < 1e-4
    with pytest.raises(UserError, match="white at 1"):
        import_checkpoint(folder / "best.pt", tmp_path / "other", pixel_mean=[147, 112, 95])


@pytest.mark.slow
def test_a_video_checkpoint_predicts_the_same(tmp_path):
    patches = np.random.default_rng(0).integers(0, 256, (63, 4, 4), np.uint8)
    write_video(tmp_path / "heart.avi", patches.repeat(28, 1).repeat(28, 2), 30)
    capture = cv2.VideoCapture(str(tmp_path / "heart.avi"))
    rgb = np.stack([capture.read()[1][..., ::-1] for _ in range(63)])[::2]
    mean, deviation = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
    clip = torch.tensor((rgb / 255 - mean) / deviation).float().permute(3, 0, 1, 2)[None]
    torch.manual_seed(0)
    make = torchvision.models.video.r2plus1d_18
    nets = [their_network(make, clip[:, :, :8]) for _ in range(2)]
    save_as_they_do(nets, tmp_path / "best.pt")
    import_checkpoint(tmp_path / "best.pt", tmp_path / "run", None, mean, deviation)
    predicted = load(tmp_path / "run").predict(pd.DataFrame({"video": ["heart.avi"]}), tmp_path)
    means, log_variances = their_outputs(nets, clip)
    np.testing.assert_allclose(predicted["prediction"], means.mean(0), rtol=0, atol=1e-4)
    variance = 100 * np.exp(0.05 * log_variances).mean(0)
    np.testing.assert_allclose(predicted["aleatoric_std"] ** 2, variance, rtol=1e-4)


@pytest.mark.parametrize("as_archive", [True, False])
def test_a_checkpoint_that_holds_code_is_refused_and_not_run(as_archive, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved = {"state_dict": {}, "state_dict_1": {}, "np_rndstate": MakesAFolder()}
    with (tmp_path / "best.pt").open("wb") as file:
        torch.save(saved, file) if as_archive else pickle.dump(saved, file, 2)
    with pytest.raises(UserError, match="could run code"):
        import_checkpoint(tmp_path / "best.pt", tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "lacks state_dict"),
        ({"module.conv1.weight": torch.zeros(64, 3, 7, 7)}, "Missing"),
        ({"module.fc_m.weight": torch.zeros(1, 512)}, "fc_m.weight"),
        ({"module.fc_m.bias": torch.tensor([torch.nan])}, "fc_m.bias"),
    ],
)
def test_other_weights_are_refused(state, message, tmp_path):
    torch.save({"state_dict": state, "state_dict_1": state}, tmp_path / "other.pt")
    with pytest.raises(UserError, match=message):
        import_checkpoint(tmp_path / "other.pt", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_file_that_is_cut_off_or_absent_is_refused(tmp_path):
    torch.save({"state_dict": torch.zeros(1000)}, path := tmp_path / "best.pt")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match="cut off"):
        import_checkpoint(path, tmp_path / "run")
    with pytest.raises(UserError, match="not a file"):
        import_checkpoint(tmp_path / "absent.pt", tmp_path / "run")
