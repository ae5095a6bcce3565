import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import ok, plan_of, run, tensors_of
from torch import nn

import rlle
from rlle.core.heads import heads_from
from rlle.data.images.augmentation import augment
from rlle.finetuning.training import backbone
from rlle.finetuning.training.objective import Objective
from rlle.finetuning.training.optimisation import scratch_optimisation
from rlle.finetuning.training.schedule import PoolSizes, Schedule, head_schedule
from rlle.finetuning.training.spectral import MAX_SPECTRAL_NORM, spectral_normalisation
from rlle.finetuning.training.tabular import TabularTrainer, fit_heads
from rlle.models.backbones.scratch_family import NETWORKS


@pytest.fixture
def command(task):
    small = ["--backbone", "resnet10-slim", "--image-size", 12, "--epochs", 3, "--batch-size", 16, "--head-steps", 100]
    return ["finetune", "--mode", "scratch", *small, "--data", task.train, "--repulsion", task.repulsion]


def operator_norm(layer, side):
    """The largest singular value of the matrix that the convolution is, at this input size."""
    basis = torch.eye(layer.in_channels * side**2).view(-1, layer.in_channels, side, side)
    return torch.linalg.matrix_norm(layer(basis).flatten(1), 2).item()


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (1, 2)])
@pytest.mark.parametrize("gain", [0.5, 20])
@torch.no_grad()
def test_the_ceiling_holds_the_true_operator_norm_and_leaves_small_weights_alone(kernel, stride, gain):
    layer, example = nn.Conv2d(3, 4, kernel, stride, kernel // 2, bias=False), torch.randn(2, 3, 6, 6)
    layer.weight.mul_(gain)
    before = operator_norm(layer, 6)
    with spectral_normalisation(layer, example):
        for _ in range(200):
            limited = layer.train()(example)
    assert type(layer) is nn.Conv2d and list(layer.state_dict()) == ["weight"]
    assert operator_norm(layer, 6) == pytest.approx(min(before, MAX_SPECTRAL_NORM), rel=0.01)
    assert (before > MAX_SPECTRAL_NORM) == (gain > 1)
    torch.testing.assert_close(layer(example), limited)


@pytest.mark.parametrize(
    ("name", "side", "width", "count"), [("resnet18", 32, 512, 11_173_962), ("mlp", 28, 256, 535_818)]
)
def test_the_networks_have_their_well_known_sizes_with_ten_classes(name, side, width, count):
    network = NETWORKS[name](side)
    assert network(torch.randn(2, 3, side, side)).shape == (2, width)
    assert sum(each.numel() for each in network.parameters()) + (width + 1) * 10 == count


def test_resnet50_takes_odd_sizes():
    assert NETWORKS["resnet50"](14)(torch.randn(2, 3, 14, 14)).shape == (2, 2048)


@pytest.mark.parametrize(("epochs", "drops", "at"), [(50, None, (25, 40)), (300, "150,250", (150, 250))])
def test_the_rates_are_those_of_the_papers_table_4(epochs, drops, at):
    settings = plan_of(mode="scratch", epochs=epochs, lr_drops=drops)
    plan = scratch_optimisation(nn.Linear(1, 1), settings, Schedule(70, [], 10, 7 * epochs, 0))
    rates = [plan.rate(step) for step in (0, 7 * at[0] - 1, 7 * at[0], 7 * at[1] - 1, 7 * at[1])]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01])
    assert plan.optimizer.defaults.items() >= {"momentum": 0.9, "weight_decay": 5e-4}.items()


def test_stage_two_puts_new_heads_on_the_frozen_network_of_stage_one(task, command):
    report = ok(*command, "--head-lr", 0.01).json
    assert report["calibration"]["accuracy"] > 0.9 and report["model"]["format"] == 5
    assert report["model"]["training"]["settings"]["backbone_lr"] == 0.1
    ok(*command, "--method", "map", "-o", "one")
    whole, one = tensors_of("rlle.safetensors"), tensors_of("one")
    assert all(torch.equal(whole[name], one[name]) for name in one if "backbone" in name)
    assert whole["members.0.backbone.1.running_mean"].any()

    again = [
        "finetune",
        "--model",
        "one",
        "--data",
        task.train,
        "--head-steps",
        1,
        "--head-epochs",
        1,
        "--method",
        "lle",
    ]
    assert "may have trained" not in ok(*again, "-o", "kept").err
    ok(*again, "--new-heads", "-o", "new")
    kept, new = (
        (tensors_of(path)["members.0.heads.weight"].mean(0) - one["members.0.heads.weight"]).norm()
        for path in ("kept", "new")
    )
    assert kept < 0.1 * new


def test_a_short_run_ends_with_the_statistics_of_its_final_weights(task, command):
    ok(*command, "--batch-size", 200, "--val", task.test, "--method", "map")
    classifier = rlle.load()
    convolution, norm = classifier.backbone[:2]
    maps = convolution(torch.stack([classifier.preprocess(path) for path in task.train.glob("*/*")]))
    torch.testing.assert_close(norm.running_var, maps.var((0, 2, 3)), rtol=0.01, atol=0)


def test_the_size_comes_from_small_images_and_the_seed_decides_the_weights():
    digits = [
        "finetune",
        "--mode",
        "scratch",
        "--backbone",
        "mlp",
        "--data",
        "digits",
        "--epochs",
        1,
        "--method",
        "map",
    ]
    assert ok(*digits, "-o", "a").json["model"]["preprocessing"]["size"] == [8, 8]
    ok(*digits, "-o", "b")
    ok(*digits, "--seed", 1, "-o", "c")
    assert Path("a").read_bytes() == Path("b").read_bytes()
    assert (
        tensors_of("a")["members.0.backbone.1.weight"] - tensors_of("c")["members.0.backbone.1.weight"]
    ).std() > 0.05


@pytest.mark.parametrize(("members", "step"), [(1, 7), (2, 37)])
def test_an_interrupted_run_resumes_to_the_same_file(command, monkeypatch, members, step):
    command, calls = [*command, "--members", members], iter(range(10**6))
    ok(*command, "-o", "unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(
            backbone, "augment", lambda *given: (next(calls) == step and signal.raise_signal(2)) or augment(*given)
        )
        assert "Stopped after step 8" in run(*command, expect=130).err
    assert "Training the backbone: 22 steps" in ok(*command, "--resume").err
    assert Path("rlle.safetensors").read_bytes() == Path("unbroken").read_bytes()
    assert not list(Path().glob("*.resume*"))


@pytest.mark.slow
def test_a_deep_ensemble_is_its_members_and_serves_like_any_model(task, command):
    report = ok(*command[:-2], "--members", 3).json
    assert (report["model"]["members"], report["model"]["heads"]) == (3, 3)
    tensors, classifier = tensors_of("rlle.safetensors"), rlle.load()
    rows = ok("score", task.strange).rows
    images, probabilities = torch.stack([classifier.preprocess(row["path"]) for row in rows]), []
    for index in range(3):
        network, prefix = NETWORKS["resnet10-slim"](12).eval(), f"members.{index}."
        network.load_state_dict(
            {k.removeprefix(prefix + "backbone."): v for k, v in tensors.items() if prefix + "backbone." in k}
        )
        logits = network(images) @ tensors[prefix + "heads.weight"][0].T + tensors[prefix + "heads.bias"][0]
        probabilities.append(logits.detach().double().softmax(1))
    each = torch.stack(probabilities)
    information = torch.special.entr(each.mean(0)).sum(1) - torch.special.entr(each).sum(2).mean(0)
    assert information.mean() > 0.01
    assert [row["epistemic"] for row in rows] == pytest.approx(information.tolist(), abs=1e-4)
    weight, bias = classifier.heads.mean_layer()
    torch.testing.assert_close(
        classifier.features(images) @ weight.T + bias, classifier(images).mean(1), atol=1e-4, rtol=1e-4
    )

    result = ok(
        "evaluate", "--data", task.test, "--ood", task.strange, "--baselines", "all", "--train", task.train
    ).json
    assert result["in_distribution"]["accuracy"] > 0.9 and result["ood"]["strange"]["scores"]["novelty"]["auroc"] > 0.9
    assert max(rlle.export("three.onnx")["largest_differences"].values()) < 0.01
    assert "deep ensemble" in run("finetune", "--data", task.train).error


def test_pretrained_members_are_finetuned_apart(task):
    report = ok(*task.finetune, "--members", 2, "--heads", 3, "--epochs", 1, "--backbone-lr", 1e-3).json
    assert (report["model"]["heads"], report["model"]["format"]) == (6, 5)
    tensors = tensors_of("rlle.safetensors")
    assert not torch.equal(tensors["members.0.backbone.conv1.0.weight"], tensors["members.1.backbone.conv1.0.weight"])


def test_each_head_of_a_sub_ensemble_ends_as_if_trained_alone(monkeypatch):
    monkeypatch.setattr(
        "rlle.finetuning.training.tabular._FEATURES_AT_ONCE", 2 * 8 * 6
    )  # Groups of two, and one left over.
    features, labels, heads = torch.randn(50, 6), torch.randint(3, (50,)), rlle.Heads(6, 3, 5)
    schedule, start = Schedule(50, [], 8, 25, seed=3), heads_from(heads.weight.clone(), heads.bias.clone())
    fit_heads(heads, features, labels, Objective("sub-ensemble", 0), TabularTrainer(schedule, 0.05, 0.01))
    orders = []
    for number in range(5):
        layer = nn.Linear(6, 3)
        layer.load_state_dict({"weight": start.weight[number], "bias": start.bias[number]})
        optimizer = torch.optim.AdamW(layer.parameters(), 0.05, weight_decay=0.01)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 25)
        orders.append([rows.tolist() for (rows,) in schedule.own_batches([number])])
        for rows in orders[-1]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(layer(features[rows]), labels[rows]).backward()
            optimizer.step()
            cosine.step()
        torch.testing.assert_close(heads.weight[number], layer.weight, atol=1e-5, rtol=1e-4)
        assert torch.tensor(orders[-1]).flatten().bincount().tolist() == [4] * 50
    assert len({json.dumps(order) for order in orders}) == 5


@pytest.mark.parametrize(
    ("images", "given", "size", "steps"),
    [(1000, None, 32, 750), (100_000, None, 256, 3910), (100_000, 32, 32, 31_250)],
)
def test_batches_of_features_grow_only_with_much_data(images, given, size, steps):
    schedule = head_schedule(plan_of(mode="heads", head_batch_size=given).head_settings, PoolSizes(images))
    assert (schedule.batch_size, schedule.steps) == (size, steps)


def test_shifting_moves_by_whole_pixels():
    spot = torch.zeros(500, 1, 32, 32)
    spot[:, :, 16, 10] = 1
    peaks, places = augment(spot, "shift").flatten(1).max(1)
    assert peaks.min() > 0.999
    assert (set((places // 32).tolist()), set((places % 32).tolist())) == (set(range(12, 21)), set(range(6, 15)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mode scratch --backbone resnet18.a1_in1k", "Did you mean resnet18?"),
        ("--mode scratch --model old", "starts from random weights"),
        ("--mode scratch --backbone mlp --image-size 224", "at most 128"),
        ("--mode scratch --backbone mlp --lr-drops soon", "--lr-drops can't be"),
        ("--mode scratch --backbone mlp --unlabelled", "needs labels"),
        ("--mode scratch --backbone resnet10-slim --batch-size 1", "batches of 2"),
        ("--backbone mlp", "--mode scratch"),
        ("--backbone resnet18 --optimizer adam", "goes with --mode scratch"),
        ("--backbone resnet18 --mode heads --members 2", "needs --mode joint or scratch"),
        ("--backbone resnet18 --mode joint --method sub-ensemble", "needs a frozen backbone"),
    ],
)
def test_what_cannot_be_trained_is_refused(task, flags, message):
    assert message in run("finetune", "--data", task.train, *flags.split()).error


def test_after_an_update_that_the_loss_scaler_skips_the_next_is_a_first_step(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)  # This fills uninitialised memory with NaN, so that any use of it shows.
    layer, scaler = nn.Linear(5, 5, bias=False), torch.GradScaler("cpu")
    optimizer = scratch_optimisation(layer, plan_of(mode="scratch"), Schedule(1, [], 1, 1, 0)).optimizer
    optimizer.param_groups[0]["lr"], start = 0.1, layer.weight.detach().clone()
    for gradient in (torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale(gradient * layer.weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(layer.weight, start - 0.1 * (2 + 5e-4 * start))


def test_files_that_cannot_be_decoded_are_left_out_before_training(task, command):
    shutil.copytree(task.train, "d")
    Path("d/red/cut.png").write_bytes(Path("d/red/000.png").read_bytes()[:900])
    Path("d/red/gone.png").symlink_to("nowhere")
    dirty = [word if word != task.train else "d" for word in command]
    report = run(*dirty, "--method", "map", "-o", "dirty", expect=3).json
    assert [entry["path"] for entry in report["unreadable"]] == ["d/red/cut.png", "d/red/gone.png"]
    ok(*command, "--method", "map", "-o", "clean")
    assert rlle.info("dirty")["id"] == rlle.info("clean")["id"]


def test_a_fresh_start_sets_every_snapshot_aside_and_an_ensemble_leaves_no_cache(command, empty_cache):
    Path("rlle.safetensors.resume.3").write_text("another run")
    assert "will not drop after epoch 9" in ok(*command, "--lr-drops", "2,9", "--members", 2).err
    assert [path.name for path in Path().glob("*.resume*")] == ["rlle.safetensors.resume.3.bak"]
    assert not (empty_cache / "features").exists()


@pytest.mark.cuda
@pytest.mark.slow
def test_a_gpu_trains_an_ensemble_from_scratch(command):
    report = ok(*command, "--members", 2, "--head-lr", 0.01).json
    assert report["environment"]["device"] == "cuda" and report["calibration"]["accuracy"] > 0.9
