"""Selection of the images that `val_fraction` holds out. Images are identified by digest, so copies stay together."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msrnet_jax.data.clips import find_clips, get_original_name
from msrnet_jax.datasets.examples import Example

log = logging.getLogger(__name__)


def select_independent_images(examples: Sequence[Example], fraction: float, seed: int) -> set[str]:
    """Return the digests of `fraction` of the images, selected individually."""
    digests = _shuffle({example.image_digest for example in examples}, seed)
    return set(digests[: _count_held_out(len(digests), fraction)])


def select_whole_clips(examples: Sequence[Example], fraction: float, seed: int) -> set[str]:
    """Return the digests of about `fraction` of the images, with all frames of a clip or none.

    The augmented copies of an image also stay together. Without clips or copies, the result equals that of
    `select_independent_images`.
    """
    clips = find_clips(examples)
    copies = defaultdict(list)
    for example in examples:
        copies[example.dataset_name, get_original_name(example)].append(example)
    groups = _merge_groups([*clips, *copies.values()], seed)
    if len(groups) == 1 and clips:
        log.warning(
            "All images are frames of one clip, so its end is held out, and the validation scores are optimistic. "
            "For an independent estimate, pass another clip as --val-data."
        )
        names = list(dict.fromkeys(map(get_original_name, clips[0])))
        last_names = set(names[-_count_held_out(len(names), fraction) :])
        return {example.image_digest for example in clips[0] if get_original_name(example) in last_names}
    if clips:
        log.info(f"The training data has {len(clips)} video clips. The frames of a clip are not split.")
    target_count = _count_held_out(sum(map(len, groups)), fraction)
    held_out: set[str] = set()
    for group in groups:
        if len(group) < 2 * (target_count - len(held_out)):  # The group brings the count closer to the target.
            held_out |= group
    if held_out >= set().union(*groups) and len(groups) > 1:
        held_out -= groups[-1]
    return held_out or min(groups, key=len)


def _merge_groups(groups: Sequence[Sequence[Example]], seed: int) -> list[set[str]]:
    """Return the digests of each group, in a seeded order. Groups that share an image are merged."""
    from scipy.cluster.hierarchy import DisjointSet

    digests = DisjointSet(example.image_digest for group in groups for example in group)
    for first, *others in groups:
        for example in others:
            digests.merge(first.image_digest, example.image_digest)
    groups_by_key = {min(subset): subset for subset in digests.subsets()}
    return [groups_by_key[key] for key in _shuffle(groups_by_key, seed)]


def _shuffle(digests: Iterable[str], seed: int) -> list[str]:
    return sorted(digests, key=lambda digest: hashlib.sha256(f"{seed}{digest}".encode()).digest())


def _count_held_out(image_count: int, fraction: float) -> int:
    return max(1, round(fraction * image_count))
