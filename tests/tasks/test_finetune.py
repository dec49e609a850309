import json
import shutil

import numpy as np
import pytest

import bilm_jax
from bilm_jax.runs.opening import open_model
from bilm_jax.tasks import resuming, ulmfit
from bilm_jax.tasks.batches import buckets
from bilm_jax.tasks.scores import assess, marks_spans, spans
from tests import reference, tiny

WORDS = ["the", "a", "film", "was", "very", "plot"]


def sentences(count, seed):
    random = np.random.default_rng(seed)
    for _ in range(count):
        words, label = (
            list(random.choice(WORDS, random.integers(2, 9))),
            random.choice(["good", "bad"]),
        )
        words.insert(random.integers(len(words)), label)
        yield words, label


@pytest.fixture
def files(tmp_path):
    def write(task):
        for seed, (name, count) in enumerate({"train": 96, "valid": 20, "test": 20}.items()):
            with open(tmp_path / name, "w") as file:
                for words, label in sentences(count, seed):
                    tagged = "".join(f"{w}\t{f'B-{w}' if w == label else 'O'}\n" for w in words)
                    print(tagged if task == "tag" else f"{label}\t{' '.join(words)}", file=file)
        flags = [x for name in ("train", "valid", "test") for x in (f"--{name}", tmp_path / name)]
        return "--task", task, *flags, "--batch", 8, "--epochs", 8, "--out", tmp_path / "out"

    return write


def test_spans_and_their_f1_by_hand():
    truth = ["B-a", "I-a", "O", "B-b", "B-b", "I-a"]
    assert spans(truth) == {(0, 2, "a"), (3, 4, "b"), (4, 5, "b"), (5, 6, "a")}
    result, by_type = assess([truth], [["I-a", "I-a", "O", "B-b", "I-b", "O"]], by_span=True)
    assert result == {"accuracy": 0.5, "precision": 0.5, "recall": 0.25, "span_f1": 1 / 3}
    assert by_type["a"] == {"precision": 1, "recall": 0.5, "f1": 2 / 3, "count": 2}
    assert assess([["x"], ["y"]], [["x"], ["x"]], False).by_type["x"]["precision"] == 0.5
    assert marks_spans(truth) and not marks_spans(["O", "INTJ"]) and not marks_spans(["O"])


def test_ulmfits_schedule_and_rates():
    factors = [ulmfit.slanted_triangle(step, 100) for step in (0, 5, 10, 55, 100)]
    assert factors == pytest.approx([1 / 32, 33 / 64, 1, 33 / 64, 1 / 32])
    groups, gradients = [{"w": np.zeros(())}] * 3, [{"w": np.float32(x)} for x in (-1, -9, -0.1)]
    moved, _ = ulmfit.update(gradients, groups, ulmfit.start(groups), rate=1)
    assert [float(group["w"]) for group in moved] == pytest.approx([1, 1 / 2.6, 1 / 6.76], rel=1e-4)


def test_every_sentence_is_in_one_batch_that_fits_it():
    lengths = np.random.default_rng(0).integers(1, 300, 500).tolist()
    batches = buckets(lengths, 8, range(500))
    assert sorted(i for batch in batches for i in batch.members) == list(range(500))
    assert all(
        lengths[i] <= b.length and len(b.members) <= b.rows for b in batches for i in b.members
    )
    assert len({batch[1:] for batch in batches}) < 12


def test_a_frozen_classifier_predicts_what_it_scored(bilm, reference_export, files, tmp_path):
    result = bilm("finetune", reference_export, *files("classify"), "--mix-output", "--json").json
    assert result["metric"] == "accuracy" and result["test"]["accuracy"] > 0.9
    assert len(result["mixes"]) == 2
    assert all(
        sum(m["weights"]) == pytest.approx(1) and np.ptp(m["weights"]) for m in result["mixes"]
    )
    tiny.assert_same_bits(
        open_model(tmp_path / "out").weights, open_model(reference_export).weights
    )

    test, moved = list(sentences(20, 2)), shutil.move(tmp_path / "out", tmp_path / "moved")
    (text := tmp_path / "text").write_text("\n" + "\n".join(" ".join(words) for words, _ in test))
    blank, *labels = bilm("predict", moved, text).out.splitlines()
    assert blank == ""
    assert np.mean(np.array(labels) == [label for _, label in test]) == result["test"]["accuracy"]
    among = json.loads(bilm("predict", moved, text, "--json").out.splitlines()[1])
    text.write_text(" ".join(test[0][0]))
    alone = bilm("predict", moved, text, "--json").json
    assert alone["probabilities"] == pytest.approx(among["probabilities"], abs=1e-4)

    (moved / "task.safetensors").write_bytes((moved / "task.safetensors").read_bytes()[:-1] + b"x")
    bilm("predict", moved, text).refuses("task.safetensors", "checksum")
    bilm("predict", reference_export, text).refuses("not a task model")


def test_other_peoples_weights_take_their_options_and_a_tokenizer(bilm, files, tmp_path):
    weights = shutil.copy(reference.FOLDER / "weights.hdf5", tmp_path)
    named = "--options", reference.FOLDER / "options.json", "--tokenizer", "words"
    assert bilm("finetune", weights, *files("classify"), *named, "--epochs", 1, "--json").json
    model = bilm_jax.load_task(tmp_path / "out")
    assert model.bilm.config == reference.config().model != open_model(weights).config
    assert model.tokenizer.kind == model.bilm.tokenizer.kind == "words"


def test_full_tuning_unfreezes_from_the_top(bilm, reference_export, files, tmp_path):
    arguments = [x for x in files("tag") if x not in ("--valid", tmp_path / "valid")]
    options = "--mode", "full", "--epochs", 3, "--learning-rate", 0.01, "--json"
    done = bilm("finetune", reference_export, *arguments, *options)
    assert "has tuned only the top 2 of its 3 layers" in done.err
    result = done.json
    assert result["metric"] == "span_f1" and result["test"]["span_f1"] > 0.9
    before, after = open_model(reference_export).weights, open_model(tmp_path / "out").weights
    moved = {name: np.abs(after[name] - x).mean() for name, x in before.items()}
    assert moved["lstm1.input_kernel"] > 2.6 * moved["lstm0.input_kernel"] > 0
    assert not any(change for name, change in moved.items() if name.startswith("encoder"))
    (tmp_path / "text").write_text("the bad film\n")
    assert (
        bilm("predict", tmp_path / "out", tmp_path / "text").out
        == "the\tO\nbad\tB-bad\nfilm\tO\n\n"
    )


def test_adapters_leave_the_bilm_alone_and_a_saved_model_scores_the_same(
    bilm, reference_export, files, tmp_path
):
    options = "--mode", "lora", "--epochs", 3, "--learning-rate", 0.01, "--json"
    result = bilm("finetune", reference_export, *files("tag"), *options).json
    assert result["test"]["span_f1"] > 0.9 and set(result["test_by_type"]) == {"good", "bad"}
    model, before = bilm_jax.load_task(tmp_path / "out"), open_model(reference_export).weights
    tiny.assert_same_bits(model.bilm.weights, before)
    change = model.loaded.stored.weights["lstm0.input_kernel"] - before["lstm0.input_kernel"]
    assert change.any()
    again = bilm("assess", tmp_path / "out", tmp_path / "test", "--json").json
    assert again == {"overall": result["test"], "by_type": result["test_by_type"]}
    assert "  good (" in bilm("assess", tmp_path / "out", tmp_path / "test").out
    (tmp_path / "other").write_text("a\tDET\nfilm\tNOUN\nthe\tDET\n")
    bilm("assess", tmp_path / "out", tmp_path / "other").refuses("none of the model's labels")


def test_an_interrupted_job_ends_as_one_that_never_stopped(
    bilm, reference_export, files, tmp_path, monkeypatch
):
    command = "finetune", reference_export, *files("tag"), "--mode", "full", "--epochs", 3
    honest = resuming.Checkpoint.save

    def save(self, latest, best):
        honest(self, latest, best)
        if latest.epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(resuming.Checkpoint, "save", save)
        assert bilm(*command, "--seed", 1).code == 130
        assert "had other inputs" in bilm(*command).err and not (tmp_path / "out").exists()
    assert "Resuming after epoch 2" in bilm(*command).err
    resumed = bilm_jax.load_task(shutil.move(tmp_path / "out", tmp_path / "resumed"))
    assert "Resuming" not in bilm(*command).err
    whole = bilm_jax.load_task(tmp_path / "out")
    tiny.assert_same_bits(
        resumed.weights | resumed.bilm.weights, whole.weights | whole.bilm.weights
    )


def test_the_control_reads_the_spelling_of_words_that_it_never_saw(tmp_path):
    random = np.random.default_rng(0)
    for name in ("train", "test"):
        stems = ("".join(random.choice(list("abcdef"), 6)) for _ in range(200))
        rows = (f"{i % 2}\t{x.title() if i % 2 else x}\n" for i, x in enumerate(stems))
        (tmp_path / name).write_text("".join(rows))
    files = {name: tmp_path / name for name in ("train", "test", "out")}
    result = bilm_jax.finetune(None, task="classify", mode="none", batch=8, epochs=4, **files)
    assert result.test["accuracy"] > 0.9


def test_the_control_needs_no_model_and_mistakes_lose_nothing(bilm, files, tmp_path):
    arguments = files("classify")
    bilm("finetune", *arguments).refuses("needs a MODEL")
    bilm("finetune", *arguments, "--mode", "none", "--examples", 1).refuses("nothing to learn")
    assert not (tmp_path / "out").exists()
    result = bilm("finetune", *arguments, "--mode", "none", "--json").json
    assert result["mixes"] == [] and result["test"]["accuracy"] > 0.9
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == ["task.json", "task.safetensors"]
    bilm("finetune", *arguments, "--mode", "none").refuses("already exists")
