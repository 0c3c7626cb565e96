"""Which axes to transform: as the file says, unless the flags say otherwise."""

import re
from collections.abc import Sequence

from fastnmm._cli.formats.recording import Recording
from fastnmm._denoise.layout import Layout

INTEGER = re.compile(r"[+-]?\d+")


def layout_of(recording: Recording, axes_flag: Sequence[str] | None, channel_flag: str | None) -> Layout:
    shape = recording.values.shape
    axes = [axis for word in axes_flag or () for axis in _numbers(word, recording, "--axes")] or recording.axes
    channel_axis = None
    if channel_flag is not None:
        channel_axis, *others = _numbers(channel_flag, recording, "--channel-axis")
        if others:
            raise ValueError(f"--channel-axis takes one axis, and {channel_flag} names {1 + len(others)}")
    elif recording.channel_axis not in [axis % len(shape) for axis in axes or () if shape]:
        channel_axis = recording.channel_axis

    try:
        return Layout.of(shape, axes, channel_axis)
    except ValueError as error:  # give the library's advice in the words of the command line
        message = re.sub(r"axes=\((.*?),?\)", lambda axes: "--axes " + axes[1].replace(",", ""), str(error))
        message = message.replace("channel_axis=", "--channel-axis ").replace("pass axes", "pass --axes")
        raise ValueError("; ".join(filter(None, [message, _listed(recording)]))) from None


def _numbers(word: str, recording: Recording, flag: str) -> list[int]:
    """Return the axes that a word means: a number, a name, or several names of one letter, such as ZYX."""
    if INTEGER.fullmatch(word):
        return [int(word)]
    names = recording.axis_names
    folded = [name and name.casefold() for name in names]
    for wanted, known in ([word], names), ([word.casefold()], folded), (list(word.casefold()), folded):
        if wanted and all(known.count(name) == 1 for name in wanted):
            return [known.index(name) for name in wanted]
    raise ValueError(f"{flag} {word} does not name one axis; {_listed(recording) or 'the file names none'}")


def _listed(recording: Recording) -> str:
    named = [f"{name} ({axis})" for axis, name in enumerate(recording.axis_names) if name]
    return f"the file's axes are {', '.join(named)}" if named else ""
