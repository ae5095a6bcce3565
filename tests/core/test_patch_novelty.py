import torch

from rlle.core.patch_novelty import PatchEvidence, decisive_sections


def test_patches_count_in_full_only_where_they_are_decisive():
    scores = torch.tensor([-1.0, 3.0, -1.0, 3.0])
    evidence = PatchEvidence(scores, torch.zeros(4), torch.tensor([True, True, False, False]))
    assert evidence.contribution().tolist() == [-4, 12, 0, 2]


def test_patches_are_decisive_where_they_tell_a_class_about_as_well_as_the_heads():
    labels = torch.arange(600) % 3
    own = torch.nn.functional.one_hot(labels)
    strangeness = torch.randn(600, 3) - own * torch.tensor([1.8, 0.0, 6.0])
    weak, strong = ((torch.randn(600, 3) + margin * own).log_softmax(1) for margin in (1.5, 9))
    assert decisive_sections(strangeness, weak, labels).tolist() == [True, False, True]
    assert decisive_sections(strangeness, strong, labels).tolist() == [False, False, True]
    assert not decisive_sections(strangeness[:20], weak[:20], labels[:20]).any()
    assert decisive_sections(strangeness[:20, :2], weak[:20, :2], (torch.arange(20) > 16).long()).tolist() == [
        True,
        False,
    ]
    assert not decisive_sections(strangeness, weak, None).any()
    assert decisive_sections(strangeness[:, :1], weak, labels).tolist() == [False]
    assert decisive_sections(strangeness[:, :1], torch.zeros(600, 1), None).tolist() == [True]
