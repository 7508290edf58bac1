"""Reads progress, losses and errors from training logs, whichever trainer wrote them.

Data flows from a file's bytes to a `Reading` (defined in `reading`):

- `follow` reads the file's new bytes. It passes an event file to `tensorboard`, which builds the
  reading by itself, and a text log to `reader`, which drives the steps below.
- `relayed` does the same for a container or a terminal, whose pictures `pictures` turns into text.
  `succession` separates runs that share a log, and `tail` gives the last lines for display.
- `lines` cuts the bytes into lines.
- `statement` parses one line into the types in `figures`. `prefixes` removes the logger's line
  number, `tables` and `bars` recognise table rows and progress bars, and `fields` finds the
  numbers. `labels` and `layouts` decide what each number means, and `text` picks among them. A
  user's own `patterns` override the result.
- `progress` combines the statements. `counters` picks the counter that is the training step,
  `unlabelled` finds unlabelled epochs and steps, and `losses` tells a NaN loss from a zero.
- `endings` looks in the same lines for errors, signals and the end of training. `rounds` looks for
  folds or stages that are still to come.

In this package a `rank` field is a priority, and a process's rank is called `process`. "Side work"
is any counted work other than training, such as an evaluation or tokenising.
"""
