"""Whole conversations as text."""

import hashlib
from dataclasses import replace

import tiny


def text_of(environment, episode):
    return environment.family.tokens.decode(episode.prompt.ids + episode.suffix.ids)


def digest(environment):
    """Of all that a model reads in `tiny.scripts`, for questions with and without options, and with two images."""
    plain, other = tiny.questions(2)
    asked = [plain, replace(other, options=["{x}", "no"]), replace(plain, image=[plain.image, other.image])]
    if not environment.family.reads_images:
        asked = [replace(question, image=None) for question in asked]
    texts = [
        text_of(environment, episode)
        for group in tiny.begin(environment, asked, 4)
        for episode in _played(environment.family, group)
    ]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _played(family, group):
    for episode, script in zip(group, tiny.scripts(family), strict=True):
        for reply in script if family.reads_images else script[-1:]:
            tiny.say(episode, family, family.write_reply(reply))
    return group
