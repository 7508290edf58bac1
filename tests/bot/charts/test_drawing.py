import asyncio
import math
import subprocess
import sys

import psutil
import pytest

from bot.charts.chart import chart_of
from bot.charts.drawing import ChartError, draw
from bot.charts.figure import figure_of
from tests.support.processes import until
from tests.support.timeline import Timeline


def chart(timeline, alerts=()):
    (run,) = timeline.engine.cluster.runs.values()
    return chart_of(run, timeline.now, alerts)


def played(minutes, name="llama", *, logs=True):
    timeline = Timeline()
    trainee = timeline.start(name)
    trainee.logs = logs
    timeline.play(minutes)
    return timeline, trainee


def panels(figure):
    return {axes.get_title("left"): axes for axes in figure.axes if axes.get_title("left")}


def words(figure):
    legends = (text for legend in figure.legends for text in legend.texts)
    return "\n".join(text.get_text() for text in (*figure.texts, *legends))


def test_a_hang_shows_no_speed_at_full_utilisation_with_its_marks():
    timeline, trainee = played(15)
    timeline.save(trainee)
    saved_at = timeline.now
    trainee.hang("spin")
    timeline.play(10)
    figure = figure_of(chart(timeline, [(timeline.now, "stall")]))
    last = {title: axes.lines[0].get_ydata()[-1] for title, axes in panels(figure).items()}
    assert last == {
        "Speed, steps/s": 0,
        "Loss": 2,
        "GPU utilisation, %": 100,
        "Power per GPU, W": pytest.approx(130, abs=3),
    }
    for axes in figure.axes:
        assert [line.get_xdata()[0] for line in axes.lines[-2:]] == [saved_at, timeline.now]
    assert "stall alert\ncheckpoint\nusual speed" in words(figure)


def test_every_line_breaks_where_the_node_was_blind():
    timeline, _ = played(5)
    timeline.silent = {"gpu1"}
    timeline.play(5)
    middle = timeline.now - 150
    timeline.silent = set()
    timeline.play(5)
    shown = panels(figure_of(chart(timeline)))
    assert len(shown) == 4
    for axes in shown.values():
        after = [value for time, value in axes.lines[0].get_xydata() if time > middle]
        assert math.isnan(after[0]) and math.isfinite(after[-1])


def test_what_is_not_known_is_left_out_and_named():
    figure = figure_of(chart(played(5, logs=False)[0]))
    assert list(panels(figure)) == ["GPU utilisation, %", "Power per GPU, W"]
    assert "Not seen: speed, loss." in words(figure)
    assert "Nothing has been measured yet." in words(figure_of(chart(played(0)[0])))


def test_a_loss_that_was_never_a_number_is_shown():
    timeline, trainee = played(0, logs=False)
    timeline.send("progress", trainee, step=1, loss=math.nan)
    timeline.play(1)
    figure = figure_of(chart(timeline))
    assert len(panels(figure)["Loss"].patches) == 1
    assert "NaN loss" in words(figure)


def test_a_long_runs_last_hour_has_a_scale_of_its_own():
    timeline, _ = played(200)
    earlier, latest = (axes.get_xlim() for axes in figure_of(chart(timeline)).axes[:2])
    assert earlier == (timeline.now - 200 * 60 + 10, timeline.now - 3600)
    assert latest[0] == earlier[1] < timeline.now < latest[1]


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("name", [r"$\frac{$ \x", "\x1b[31m模型\n🔥", "W" * 200])
def test_any_name_is_one_line_that_fits(name):
    figure = figure_of(chart(played(0, name)[0]))
    figure.draw_without_rendering()
    heading = figure.texts[0]
    assert heading.get_text().isprintable() and heading.get_text().endswith("(gpu1:100)")
    assert heading.get_window_extent().x1 < figure.bbox.width


@pytest.mark.heavy
async def test_it_is_drawn_with_no_home_whatever_the_users_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    monkeypatch.setenv("MPLBACKEND", "nonsense")
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nsavefig.dpi: 10\n")
    monkeypatch.chdir(tmp_path)
    png = await draw(chart(played(1 / 3)[0]))
    assert png[1:4] == b"PNG" and int.from_bytes(png[16:20]) == 960
    assert not (tmp_path / "missing").exists()


@pytest.mark.heavy
def test_the_bot_does_not_load_matplotlib():
    program = "import sys, bot.slack.pictures; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("program", "reason"),
    [("raise MemoryError", "MemoryError"), ("print('no picture')", "exit status 0")],
)
async def test_a_failure_says_why(painter, program, reason):
    painter(program)
    with pytest.raises(ChartError, match=reason):
        await draw(chart(played(0)[0]))


async def test_a_drawing_that_is_given_up_leaves_no_process(painter, tmp_path):
    pid = tmp_path / "pid"
    painter(f"open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(100)")
    drawing = asyncio.create_task(draw(chart(played(0)[0])))
    child = int(await until(lambda: pid.exists() and pid.read_text()))
    drawing.cancel()
    await asyncio.wait([drawing])
    await until(lambda: not psutil.pid_exists(child))


async def test_drawings_take_turns(painter, tmp_path):
    busy = repr(str(tmp_path / "busy"))
    png = b"\x89PNG\r\n\x1a\n"
    painter(f"os.mkdir({busy}); time.sleep(0.1); os.rmdir({busy}); os.write(1, {png!r})")
    assert await asyncio.gather(*(draw(chart(played(0)[0])) for _ in range(3))) == [png] * 3
