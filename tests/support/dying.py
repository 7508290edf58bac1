"""Programs that run the real bot or collector, and kill it at a chosen moment."""

import json
import sqlite3
from contextlib import closing

# Runs the real bot, and kills it the moment that the named stage has been stored.
DYING_BOT = """
import os, signal, sys
from bot.cancel.record import Cancel
from bot.cli.main import main
from bot.store.records import Store

stage, commit = sys.argv.pop(1), Store.commit

def commit_then_die(self, changes, *rest):
    commit(self, changes, *rest)
    if any(isinstance(each, Cancel) and each.stage == stage for each in changes):
        os.kill(os.getpid(), signal.SIGKILL)

Store.commit = commit_then_die
main()
"""

# Runs the real collector, and kills it when it has carried out the named request but not answered.
DYING_COLLECTOR = """
import os, signal, sys
from collectors.handler import RequestHandler
from collectors.main import main

kind, answer = sys.argv.pop(1), RequestHandler.answer

async def answer_then_die(self, request):
    result = await answer(self, request)
    if getattr(request, "step", request.type) == kind:
        os.kill(os.getpid(), signal.SIGKILL)
    return result

RequestHandler.answer = answer_then_die
main()
"""


def stored_stage(bot):
    with closing(sqlite3.connect(bot.state_dir / "gpuward.db")) as database:
        return json.loads(database.execute("SELECT state FROM cancels").fetchone()[0])["stage"]
