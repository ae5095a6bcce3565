import numpy as np
import pytest
import scipy.stats
import torch
from helpers import plan_of

import rlle
from rlle.checkpoints.head_settings import HeadTraining
from rlle.core.heads import Heads, heads_from
from rlle.data.images.augmentation import softened
from rlle.finetuning.training.objective import Objective
from rlle.finetuning.training.schedule import PoolSizes, Schedule, head_rate, head_schedule, settings_for_teaching
from rlle.finetuning.training.tabular import TabularTrainer, fit_heads
from rlle.settings import DEFAULT_BACKBONE, FinetuneSettings


@pytest.mark.parametrize(
    ("method", "space"), [("fs-rlle", "probabilities"), ("fs-rlle", "logits"), ("rlle", "logits"), ("lle", "logits")]
)
def test_gradient_matches_the_loss_written_out_head_by_head(method, space):
    heads, labels = rlle.Heads(6, 3, 4).double(), torch.tensor([0, 2, 1, 1, 0])
    training, strange = torch.randn(5, 6).double(), torch.randn(3, 6).double()

    def particle(i):
        if method == "rlle":
            return torch.cat([heads.weight[i].flatten(), heads.bias[i]])
        logits = strange @ heads.weight[i].T + heads.bias[i]
        return (logits.softmax(1) if space == "probabilities" else logits).flatten()

    squared = torch.stack(
        [torch.stack([(particle(i) - particle(j).detach()).square().sum() for j in range(4)]) for i in range(4)]
    )
    bandwidth = np.median(squared.detach()) / np.log(5)
    expected = 0
    for i in range(4):
        expected += torch.nn.functional.cross_entropy(training @ heads.weight[i].T + heads.bias[i], labels) / 4
        expected += 0 if method == "lle" else 0.3 * (-squared[i] / bandwidth).exp().sum().log() / 4

    loss = Objective(method, 0.3, space)(heads, heads(torch.cat([training, strange])), labels)
    torch.testing.assert_close(loss, expected)
    parameters = list(heads.parameters())
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), torch.autograd.grad(expected, parameters))


def test_schedule_passes_over_every_image_and_shares_repulsion_equally():
    batches = np.stack(list(Schedule(100, [5, 500], batch_size=32, steps=250, seed=0).batches()))
    assert batches.shape == (250, 48)
    assert np.bincount(batches[:, :32].ravel()).tolist() == [80] * 100
    assert (batches[:, 32:].min(), batches[:, 32:].max()) == (100, 604)
    assert (batches[:, 32:] < 105).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("method", ["fs-rlle", "rlle", "lle"])
def test_ensembles_side_by_side_each_get_the_loss_of_their_own_rows(method):
    heads, features, labels = rlle.Heads(6, 3, 8).double(), torch.randn(12, 6).double(), torch.tensor([0, 2, 1, 1, 0])
    kept = torch.ones(12, 2).double()
    kept[[1, 6, 10], 1] = 0
    actual = Objective(method, 0.3)(heads, heads(features), labels, examples=3, kept=kept)
    gradients = torch.autograd.grad(actual, heads.weight)[0].chunk(2)
    for own, weight, bias, gradient in zip(
        kept.T.bool(), heads.weight.chunk(2), heads.bias.chunk(2), gradients, strict=True
    ):
        alone = heads_from(weight, bias)
        loss = Objective(method, 0.3)(alone, alone(features[:9][own[:9]]), labels[own[:5]])
        if method == "fs-rlle":
            loss = loss + 0.03 * rlle.repulsion(alone(features[9:][own[9:]]).softmax(2).transpose(0, 1))
        torch.testing.assert_close(gradient, torch.autograd.grad(loss, alone.weight)[0])


def test_a_folds_heads_do_not_depend_on_its_images():
    def fitted(features, labels):
        heads = rlle.Heads(6, 3, 2, generator=torch.Generator().manual_seed(0))
        trainer, folds = (
            TabularTrainer(Schedule(30, [10], 8, 20, 0), 0.01, 0.01),
            torch.tensor([0, 1, -1] * 10 + [-1] * 10),
        )
        return heads, *fit_heads(heads, features, labels, Objective("fs-rlle", 0.1), trainer, folds)

    features, labels = torch.randn(40, 6), torch.randint(3, (30,))
    before = fitted(features, labels)
    features[:30:3], labels[::3] = 5, 0
    same = [torch.equal(old.weight, new.weight) for old, new in zip(before, fitted(features, labels), strict=True)]
    assert same == [False, True, False]


def test_large_heads_train_as_a_plain_loop_does():
    """They take another kernel where the processor has AVX-512."""
    features, labels = torch.randn(96, 500), torch.randint(200, (96,))
    heads, schedule = rlle.Heads(500, 200, 10), Schedule(96, [], 96, 3, 0)
    weight, bias = (each.detach().clone().requires_grad_() for each in heads.parameters())
    optimizer = torch.optim.AdamW([weight, bias], weight_decay=0.01)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.01 * schedule.rate(step)
        losses = [torch.nn.functional.cross_entropy(features @ weight[at].T + bias[at], labels) for at in range(10)]
        torch.stack(losses).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    fit_heads(heads, features, labels, Objective("lle", 0), TabularTrainer(schedule, 0.01, 0.01))
    assert (heads.weight - weight).abs().mean() < 1e-6
    assert (heads.bias - bias).abs().mean() < 1e-6


@pytest.mark.parametrize(("given", "small", "large"), [(None, 0.01, 0.005), ("1/n", 0.01, 1e-5), ("0.2", 0.2, 0.2)])
def test_the_repulsion_weight_has_a_floor_unless_it_is_given(given, small, large):
    assert list(map(plan_of(repulsion_weight=given).head_settings.weight_for, (100, 100_000))) == [small, large]


@pytest.mark.parametrize(
    ("options", "norm", "steps", "rate"),
    [
        ({}, 60, 750, 0.004),
        ({}, 1200, 750, 0.001),
        ({"head_lr": 0.01}, 60, 3000, 0.01),
        ({"head_steps": 50}, 60, 50, 0.001),
    ],
)
def test_few_steps_get_a_higher_rate_only_by_default_and_on_small_features(options, norm, steps, rate):
    plan = plan_of(**options).head_settings
    assert (head_schedule(plan, PoolSizes(100)).steps, head_rate(plan, steps, torch.full((5, 60), norm / 60))) == (
        steps,
        rate,
    )


def test_the_default_backbone_takes_few_generated_repulsion_images_unless_told_otherwise():
    def limit(images, **options):
        return plan_of(images, **{"backbone": DEFAULT_BACKBONE, **options}).repulsion_images

    assert [limit(700), limit(4800), limit(48_000)] == [32, 200, 1000]
    assert limit(700, repulsion_images=1000) == limit(700, backbone="resnet18") == limit(700, repulsion="dtd") == 1000


def test_teaching_condenses_a_long_default_run_once_and_keeps_the_users_steps():
    def schedule(settings, earlier):
        settings = settings_for_teaching(settings, earlier, 15_000)
        planned = head_schedule(settings, PoolSizes(15_000))
        return planned.steps, settings.learning_rate, planned.batch_size

    default = plan_of().head_settings
    assert schedule(default, HeadTraining(4690, 0.001)) == pytest.approx((1000, 0.00469, 64))
    assert schedule(default, HeadTraining(1000, 0.00469)) == pytest.approx((1000, 0.00469, 64))
    assert schedule(plan_of(head_steps=3000).head_settings, HeadTraining(4690, 0.001)) == (4690, 0.001, 32)


@pytest.mark.parametrize("mode", ["heads", "joint", "scratch"])
def test_typing_a_settings_default_changes_nothing(mode):
    fields = FinetuneSettings.model_fields
    defaults = {name: field.default for name, field in fields.items() if name not in ("backbone", "device", "mode")}
    plan = plan_of(mode=mode)
    assert plan_of(mode=mode, **defaults) == plan
    # So too for those that the help gives in words.
    shown = {"head_steps": 750, "heads": 10, "method": "fs-rlle"} | ({} if mode == "heads" else {"holdout": 0.15})
    assert plan_of(mode=mode, **shown) == plan


def test_exposure_adds_the_divergence_from_uniform_to_the_heads_mean_on_unlabelled_images():
    heads = Heads(6, 4, 3).double()
    logits, labels = heads(torch.randn(9, 6).double()), torch.randint(4, (5,))
    mean = logits[5:].softmax(2).mean(1).detach().numpy()
    expected = scipy.stats.entropy(np.full_like(mean, 0.25), mean, axis=1).mean()
    with_it, without = (
        Objective("fs-rlle", 0.05, exposure=each)(heads, logits, labels, examples=1) for each in (0.5, 0)
    )
    assert (with_it - without).item() == pytest.approx(0.5 * expected)


def test_exposure_is_on_where_a_backbone_trains_and_zero_is_the_papers_loss():
    def weights(**options):
        settings = plan_of(**options).head_settings
        return settings.exposure_weight, settings.weight_for(10_000)

    assert weights(mode="joint") == (0.5, 0.05)
    assert weights(mode="joint", exposure_weight=0) == weights(mode="heads") == weights(mode="scratch") == (0, 0.005)


def test_only_the_chosen_images_are_softened_and_every_rank_draws_alike():
    images = torch.randn(6, 3, 8, 8)
    torch.manual_seed(1)
    whole = softened(images, range(3, 5), 6)
    assert [not each.equal(image) for each, image in zip(whole, images, strict=True)] == [0, 0, 0, 1, 1, 0]
    assert (whole[3:5].diff().std((1, 2, 3)) < images[3:5].diff().std((1, 2, 3))).all()
    torch.manual_seed(1)
    assert softened(images[1::2], range(3, 5), 6, slice(1, None, 2)).equal(whole[1::2])
