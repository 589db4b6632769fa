"""What happens to a log between the terminal and the bug report."""

import gzip
import html
import json
import random
import re
import textwrap

PREFIXES = (
    "[rank3]: ",
    "[default0]:",
    "12: ",
    "[1,0]<stderr>:",
    "node-07: ",
    "2024-03-09T11:02:45.123456789Z ",
    "2024-03-09T11:02:45.1Z stderr F ",
    "[2024-03-09 11:02:45,120] [INFO] ",
    "Mar  9 11:02:45 gpu1 python3[4120]: ",
    "(RayTrainWorker pid=4120, ip=10.0.0.4) ",
    "job_1  | ",
    "812.4s 311 ",
    "11:02:45 ",
)
BAR = "\rEpoch 3:  {0}%|████▌     | {0}/100 [00:12<00:31,  3.52it/s, loss=0.413]"


def each_line(change):
    return lambda text, rng: "\n".join(change(line, rng) for line in text.split("\n"))


def prefixed(text, rng):
    prefix = rng.choice(PREFIXES)
    return "\n".join(prefix + line for line in text.split("\n"))


def cut(text, rng):
    width = rng.randrange(72, 121)
    lines = text.split("\n")
    return "\n".join(line[at : at + width] for line in lines for at in range(0, len(line) or 1, width))


def filled(text, rng):
    width = rng.randrange(72, 121)
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n"))


def with_bars(line, rng):
    drawn = "".join(BAR.format(rng.randrange(100)) for _ in range(2))
    return rng.choice([drawn + line, f"{drawn}\n{line}", line, line, line, line])


def chatter(line, rng):
    return rng.choice([f"wandb: syncing run bright-sky-{rng.randrange(99)}\n{line}", *[line] * 9])


def smart_quotes(text, rng):
    text = re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", text)
    return re.sub(r"(?<!\w)'", "\u2018", text).replace("'", "\u2019")


# In the order in which they could happen. At most one of each group applies.
STAGES = (
    [each_line(chatter)],
    [each_line(lambda line, rng: f"\x1b[1;31m{line}\x1b[0m"), prefixed, each_line(with_bars), cut, filled],
    [prefixed],
    [
        lambda text, rng: re.sub(r"__(\w+?)__", r"\1", text),
        lambda text, rng: re.sub(r"__(\w+?)__", r"**\1**", text),
        lambda text, rng: text.replace("_", "\\_"),
        lambda text, rng: re.sub(r"<[a-z]+>", "", text),
    ],
    [smart_quotes, lambda text, rng: html.escape(text)],
    [each_line(lambda line, rng: line.strip(" ")), lambda text, rng: text.replace("\n", "\n\n")],
    [
        each_line(lambda line, rng: f"> {line}"),
        lambda text, rng: f"```python\n{text}\n```",
        each_line(lambda line, rng: json.dumps({"log": line + "\n", "stream": "stderr"})),
    ],
    [lambda text, rng: text.replace("\n", "\r\n")],
)
ENCODINGS = ("utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")


def messy(text, seed):
    rng = random.Random(seed)
    for stage in STAGES:
        if rng.random() < 0.55:
            text = rng.choice(stage)(text, rng)
    encoding = rng.choice(ENCODINGS)
    if encoding.startswith("utf-16") and not text[0].isascii():
        encoding = "utf-16"  # without its mark, UTF-16 is known only by a first character that is ASCII
    data = text.encode(encoding)
    return gzip.compress(data) if rng.random() < 0.2 else data
