import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import actlab
from actlab.activations import resolve
from actlab.tasks.base import Trial


def test_a_loaded_network_scores_what_the_run_scored(digits, tmp_path):
    outcome = digits.run(
        resolve("star_relu"), {"skip": True, "alternate": True, "epochs": 1}, Trial(0, "cpu")
    )
    digits.save(tmp_path)
    model, test = actlab.load(tmp_path), digits.data.test
    guesses = model.predict(test.pixels)
    right = np.mean(
        [guess == model.classes[label] for guess, label in zip(guesses, test.labels, strict=True)]
    )
    assert 100 * right == pytest.approx(outcome.score, abs=1.1)  # the run may have been in bf16

    clearest = int(model(model.preprocess(test.pixels)).softmax(1).amax(1).argmax())
    Image.fromarray(test.pixels[clearest, ..., 0]).resize((64, 64)).save(tmp_path / "digit.png")
    assert (
        model.predict(tmp_path / "digit.png") == model.predict([test.pixels[clearest]]) == [guesses[clearest]]
    )
    assert model(model.preprocess(test.pixels[:3])).shape == (3, 10)
    with pytest.raises(actlab.UsageError, match="uint8"):
        model.predict(test.pixels[0] / 255)

    plain = "import sys, torch; print(*torch.load(sys.argv[1])['head.weight'].shape, 'actlab' in sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", plain, tmp_path / "weights.pt"], capture_output=True, text=True
    )
    assert loaded.stdout.split() == ["10", "32", "False"]


def test_loading_runs_no_file_that_the_folder_names(digits, tmp_path):
    (tmp_path / "mine.py").write_text("def bent(x):\n    return x.relu() + x / 10\n")
    spec = f"{tmp_path / 'mine.py'}:bent"
    digits.run(resolve(spec), {"epochs": 0.1}, Trial(0, "cpu"))
    digits.save(tmp_path)
    with pytest.raises(actlab.UsageError, match="pass activation="):
        actlab.load(tmp_path)
    assert actlab.load(tmp_path, activation=spec).network.act.activation.name == spec


def test_a_folder_without_weights_says_what_saves_them(tmp_path):
    with pytest.raises(actlab.UsageError, match="actlab train"):
        actlab.load(tmp_path)
