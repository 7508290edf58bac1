"""Released names that have changed. `_compat.py` keeps each of them working.

Rows are never removed. No other source file mentions an old name.
"""

# Old module -> new module.
MODULES: dict[str, str] = {
    "bot.alerts.herald": "bot.alerts.notifier",
    "bot.alerts.wishes": "bot.alerts.waitlist",
    "bot.cancel.desk": "bot.cancel.manager",
    "bot.cancel.ways": "bot.cancel.planning",
    "bot.cards": "bot.text.cards",
    "bot.cli.asking": "bot.cli.client",
    "bot.cli.doctoring": "bot.cli.doctor",
    "bot.cli.running": "bot.cli.serve",
    "bot.cli.scan_report": "bot.scan.report",
    "bot.cli.scan_survey": "bot.scan.survey",
    "bot.cli.scanning": "bot.cli.scan",
    "bot.cli.watching": "bot.cli.watch",
    "bot.commands.cancelling": "bot.commands.cancel",
    "bot.commands.listings": "bot.commands.json_views",
    "bot.commands.naming": "bot.commands.lookup",
    "bot.commands.offers": "bot.commands.cancel_prompts",
    "bot.commands.peek": "bot.commands.log",
    "bot.commands.people": "bot.commands.accounts",
    "bot.commands.quieting": "bot.commands.mutes",
    "bot.demo.play": "bot.demo.scenario",
    "bot.demo.stage": "bot.demo.simulated_node",
    "bot.dozing": "bot.event_loop",
    "bot.state.admission": "bot.ingest.admission",
    "bot.state.limits": "bot.ingest.limits",
    "bot.state.phrases": "bot.text.phrases",
    "bot.state.rhythm": "bot.state.activity",
    "bot.state.roster": "bot.state.run_registry",
    "bot.state.site": "bot.state.run_settings",
    "bot.terminal.pictures": "bot.terminal.charts",
    "collectors.answers": "collectors.handler",
    "collectors.clock": "collectors.common.clock",
    "collectors.fitting": "collectors.link.truncate",
    "collectors.jobs": "collectors.schedulers.poller",
    "collectors.link.answering": "collectors.link.remote_requests",
    "collectors.link.redial": "collectors.link.reconnect",
    "collectors.one_run": "collectors.selection.single_run",
    "collectors.pauses": "collectors.cancel.script_pause",
    "collectors.plans": "collectors.cancel.plans",
    "collectors.polling": "collectors.common.polling",
    "collectors.rivals": "collectors.selection.competing_jobs",
    "collectors.runs.afar": "collectors.run_files.file_only",
    "collectors.runs.authorship": "collectors.run_files.authorship",
    "collectors.runs.clues": "collectors.run_files.locations",
    "collectors.runs.folders": "collectors.run_files.folders",
    "collectors.runs.followed": "collectors.run_files.followed",
    "collectors.runs.locate": "collectors.run_files.locate",
    "collectors.runs.logset": "collectors.run_files.logset",
    "collectors.runs.outcome": "collectors.run_files.outcome",
    "collectors.runs.own_saves": "collectors.run_files.own_saves",
    "collectors.runs.streams": "collectors.run_files.streams",
    "collectors.runs.view": "collectors.run_files.view",
    "collectors.runs.walk": "collectors.run_files.walk",
    "collectors.runs.watcher": "collectors.run_files.watcher",
    "collectors.scope": "collectors.selection.base",
    "collectors.service": "collectors.common.service",
    "collectors.settings": "collectors.common.settings",
    "collectors.ssh.census": "collectors.ssh.tracker",
    "collectors.stop": "collectors.cancel.stopper",
    "collectors.units": "collectors.common.units",
}

# Current module -> old name -> new name, or `MODULE:NAME` if it has moved to another module.
NAMES: dict[str, dict[str, str]] = {
    "bot.alerts.board": {
        "Wish": "WaitlistEntry",
    },
    "bot.alerts.endings": {
        "ending": "resolution_text",
        "last_word": "passed_notice",
    },
    "bot.alerts.messages": {
        "TEACHABLE": "RULES_WITH_NORMAL_BUTTON",
        "announcement": "alert_card",
        "summary": "storm_summary",
        "to": "recipient",
    },
    "bot.alerts.notifier": {
        "Herald": "Notifier",
        "Told": "NotifierChanges",
    },
    "bot.alerts.waitlist": {
        "grant_wishes": "check_waitlist",
    },
    "bot.bus": {
        "_MOST_UNSTORED": "_MAX_UNSTORED",
    },
    "bot.cancel.machine": {
        "parting_requests": "resume_script_requests",
    },
    "bot.cancel.manager": {
        "CancelDesk": "CancelManager",
    },
    "bot.cancel.planning": {
        "within_reach": "can_signal_all_ranks",
    },
    "bot.charts.timescale": {
        "Stretch": "AxisSegment",
        "stretches_of": "segments_of",
    },
    "bot.commands.accounts": {
        "notify": "bot.commands.waitlist:notify",
    },
    "bot.commands.cancel": {
        "Cancelling": "CancelCommands",
        "about": "cancel_reply",
    },
    "bot.commands.log": {
        "peek": "show_log",
    },
    "bot.commands.overview": {
        "natural": "natural_sort_key",
        "troubles": "run_flags",
    },
    "bot.commands.router": {
        "ANSWERS": "CONFIRMATION_ACTIONS",
    },
    "bot.delivery.outbox": {
        "Chat": "Receiver",
        "Nowhere": "NullReceiver",
        "_LONGEST_RETRY_S": "_MAX_RETRY_S",
    },
    "bot.demo.scenario": {
        "play": "run_demo",
    },
    "bot.demo.simulated_node": {
        "Stage": "SimulatedNode",
    },
    "bot.doctor.examine": {
        "examine": "run_checks",
    },
    "bot.engine": {
        "Judged": "bot.evaluation.evaluator:Judged",
        "Memory": "EngineState",
    },
    "bot.event_loop": {
        "DozingSelector": "BatchingSelector",
    },
    "bot.health": {
        "PATIENCE_S": "GRACE_S",
    },
    "bot.http.heartbeat": {
        "beat": "send_heartbeats",
    },
    "bot.http.publishing": {
        "MOST_BYTES_IN_FLIGHT": "MAX_BYTES_IN_FLIGHT",
    },
    "bot.http.routes": {
        "Door": "ListenerAuth",
        "guarded": "require_token",
    },
    "bot.ingest.admission": {
        "MOST_LINES": "MAX_LINES",
        "MOST_NODES": "MAX_NODES",
        "MOST_RUNS": "MAX_RUNS",
        "MOST_RUNS_ON_A_NODE": "MAX_RUNS_ON_A_NODE",
        "Newcomers": "CapacityCheck",
        "Pace": "RateLimiter",
        "no_room_for": "node_limit_error",
        "own_events": "accepted_events",
    },
    "bot.ingest.limits": {
        "MOST_CHARACTERS": "MAX_CHARACTERS",
        "MOST_DEPTH": "MAX_DEPTH",
        "MOST_EVENT_BYTES": "MAX_EVENT_BYTES",
        "MOST_ITEMS": "MAX_ITEMS",
        "MOST_NODES": "MAX_NODES",
        "MOST_TEXT_CHARACTERS": "MAX_TEXT_CHARACTERS",
        "Place": "FieldPath",
    },
    "bot.nats.reader": {
        "Place": "StreamPosition",
        "Stored": "StoredMessage",
    },
    "bot.replay": {
        "Told": "TimedChange",
    },
    "bot.rules.base": {
        "Moment": "EvalContext",
    },
    "bot.rules.clash": {
        "Claim": "Allocation",
    },
    "bot.slack.api": {
        "UncertainError": "OutcomeUnknownError",
    },
    "bot.slack.connection": {
        "_LONGEST_RETRY_S": "_MAX_RETRY_S",
    },
    "bot.slack.pictures": {
        "Pictures": "ChartUploader",
        "_MOST_WAITING": "_MAX_WAITING",
        "_PATIENCE_S": "_MAX_WAIT_S",
    },
    "bot.state.activity": {
        "Longest": "RollingMax",
        "Rhythm": "ActivityStats",
    },
    "bot.state.run_registry": {
        "Roster": "RunRegistry",
    },
    "bot.state.run_settings": {
        "Site": "RunSettings",
    },
    "bot.state.usage": {
        "Meter": "UsageMeter",
    },
    "bot.store.connection": {
        "is_out_of_reach": "is_unavailable",
    },
    "bot.terminal.text": {
        "chosen": "match_button",
    },
    "bot.text.cards": {
        "aligned": "align_columns",
        "folded": "wrap_columns",
        "harmless": "strip_control_chars",
    },
    "bot.watch": {
        "Say": "Printer",
    },
    "collectors.cancel.plans": {
        "Plans": "PlanStore",
    },
    "collectors.cancel.script_pause": {
        "Pauses": "ScriptPauses",
    },
    "collectors.checkpoints.disk": {
        "Disk": "ReadCache",
    },
    "collectors.checkpoints.layouts": {
        "Finding": "LayoutMatch",
        "Proof": "Completeness",
    },
    "collectors.checkpoints.names": {
        "says_data": "suggests_data",
        "says_output": "suggests_output",
        "says_save": "suggests_save",
    },
    "collectors.common.clock": {
        "report_steps": "log_clock_steps",
    },
    "collectors.common.polling": {
        "poll_for_ever": "poll_forever",
    },
    "collectors.handler": {
        "Answerer": "RequestHandler",
        "Sight": "LatestSample",
    },
    "collectors.host.files": {
        "born_at": "creation_time",
    },
    "collectors.host.lanes": {
        "_PATIENCE_S": "_MAX_QUEUE_WAIT_S",
    },
    "collectors.link.base": {
        "TurnedAwayError": "LinkRejectedError",
    },
    "collectors.link.frames": {
        "MOST_BYTES": "MAX_BYTES",
        "MOST_MESSAGE_BYTES": "MAX_MESSAGE_BYTES",
    },
    "collectors.link.nats.session": {
        "BROKEN": "CONNECTION_ERRORS",
        "STRANDED_S": "SWITCH_SERVER_AFTER_S",
        "heed_cancellation": "raise_if_cancelled",
    },
    "collectors.link.nats.wire": {
        "STORE_S": "PUBLISH_TIMEOUT_S",
    },
    "collectors.link.peer": {
        "UNREADABLE": "BAD_HELLO_TEXT",
        "bots_objection": "name_conflict",
    },
    "collectors.link.reconnect": {
        "Redial": "Reconnector",
    },
    "collectors.link.tls": {
        "OUT_OF_DATE": "CERTIFICATE_DATE_ERRORS",
        "distrust": "certificate_error_text",
        "trusting": "client_context",
    },
    "collectors.link.truncate": {
        "fitted": "truncate_jobs_event",
    },
    "collectors.logs.lines": {
        "MOST_LINE_CHARS": "MAX_LINE_CHARS",
    },
    "collectors.logs.reading": {
        "MOST_EPOCH_TIMES": "MAX_EPOCH_TIMES",
        "MOST_METRICS": "MAX_METRICS",
    },
    "collectors.logs.statement": {
        "PLAIN_BAR": "PLAIN_BAR_PRIORITY",
        "USERS_PATTERN": "USER_PATTERN_PRIORITY",
    },
    "collectors.requests": {
        "Glimpse": "Diagnostics",
        "Peek": "DiagnosticsRequest",
    },
    "collectors.run_files.file_only": {
        "FileSubject": "FileSource",
        "Hints": "WatchOptions",
        "Rivals": "CompetingJobs",
    },
    "collectors.run_files.followed": {
        "Followed": "FollowedRun",
    },
    "collectors.run_files.locate": {
        "ProcessSubject": "ProcessSource",
    },
    "collectors.run_files.locations": {
        "Clues": "FileLocations",
        "Subject": "RunSource",
    },
    "collectors.run_files.outcome": {
        "Setback": "ClearedError",
        "Setbacks": "ClearedErrors",
    },
    "collectors.run_files.view": {
        "Shared": "OtherRunsFiles",
        "View": "RunFiles",
    },
    "collectors.run_files.watcher": {
        "Head": "EventHeader",
    },
    "collectors.runs.commands": {
        "serves_gpus": "is_gpu_service",
    },
    "collectors.runs.tracker": {
        "Census": "RunSnapshot",
    },
    "collectors.schedulers.base": {
        "Finished": "CommandResult",
    },
    "collectors.schedulers.commands": {
        "reading": "parsing",
    },
    "collectors.schedulers.membership": {
        "Scheduler": "SchedulerName",
    },
    "collectors.schedulers.poller": {
        "JobWatch": "JobPoller",
    },
    "collectors.selection.base": {
        "WholeNode": "NodeScope",
    },
    "collectors.selection.competing_jobs": {
        "RivalSearch": "CompetingJobSearch",
    },
    "collectors.selection.single_run": {
        "OneRun": "SingleRunScope",
    },
    "collectors.ssh.hosts": {
        "MOST_HOSTS": "MAX_HOSTS",
    },
    "collectors.ssh.probe": {
        "Reading": "HostSample",
    },
    "collectors.ssh.tracker": {
        "Census": "RunSnapshot",
    },
}

# Current module -> current class -> old method or attribute -> new one.
MEMBERS: dict[str, dict[str, dict[str, str]]] = {
    "bot.alerts.notifier": {
        "Notifier": {
            "tell": "notify",
        },
    },
    "bot.bus": {
        "Bus": {
            "carry_out": "commit",
            "objection_to": "refusal_reason",
        },
    },
    "bot.engine": {
        "Engine": {
            "herald": "notifier",
            "overlook": "discount_downtime",
        },
    },
    "bot.health": {
        "Health": {
            "watched": "track_gpu_source",
        },
    },
    "bot.ingest.admission": {
        "CapacityCheck": {
            "excess": "try_add",
        },
    },
    "bot.nats.collectors": {
        "Collectors": {
            "objection": "refusal_reason",
        },
    },
    "bot.slack.bolt": {
        "Socket": {
            "until_spent": "wait_for_disconnect",
        },
    },
    "bot.state.activity": {
        "ActivityStats": {
            "note_landmark": "note_boundary",
            "resting": "gpus_inactive",
        },
    },
    "bot.state.cluster": {
        "Cluster": {
            "patience_s": "max_silence_s",
            "site": "settings",
        },
    },
    "bot.state.node": {
        "Node": {
            "is_repeat": "check_and_record_seq",
        },
    },
    "bot.state.run_registry": {
        "RunRegistry": {
            "part": "get_or_create_part",
        },
    },
    "bot.state.run_settings": {
        "RunSettings": {
            "serves": "includes_user",
        },
    },
    "bot.state.speed": {
        "Speed": {
            "start_afresh": "reset",
        },
    },
    "bot.store.connection": {
        "Database": {
            "is_in_trouble": "is_degraded",
            "keep_a_reserve": "reserve_space",
            "start_afresh": "recreate",
        },
    },
    "bot.store.records": {
        "Store": {
            "is_in_trouble": "is_degraded",
            "tidy": "prune",
        },
    },
    "bot.store.reserve": {
        "Reserve": {
            "tend": "replenish",
        },
    },
    "collectors.cancel.plans": {
        "Plan": {
            "seeing": "with_folders",
        },
    },
    "collectors.host.owners": {
        "Owner": {
            "within_reach": "can_impersonate",
        },
    },
    "collectors.link.backlog": {
        "Backlog": {
            "reminders": "run_descriptions",
        },
    },
    "collectors.link.peer": {
        "Peer": {
            "objection_to": "refusal_reason",
        },
    },
    "collectors.link.reconnect": {
        "Reconnector": {
            "say_once": "log_once",
        },
    },
    "collectors.logs.progress": {
        "Progress": {
            "bar_is_short": "bar_is_unfinished",
        },
    },
    "collectors.logs.rounds": {
        "Rounds": {
            "settle": "clear_announcement",
        },
    },
    "collectors.run_files.folders": {
        "OutputFolders": {
            "is_crowded": "is_contested",
            "trusts_its_name": "has_own_named_folder",
        },
    },
    "collectors.run_files.own_saves": {
        "OwnSaves": {
            "take": "mark_own",
        },
    },
    "collectors.runs.cpu": {
        "CpuMeter": {
            "begin_census": "begin_sample",
        },
    },
    "collectors.runs.local": {
        "LocalRun": {
            "unread_variables": "ignored_variable_messages",
        },
    },
    "collectors.runs.tracker": {
        "RunTracker": {
            "count": "update",
        },
    },
    "collectors.schedulers.poller": {
        "JobPoller": {
            "has_none": "no_scheduler",
        },
    },
    "collectors.selection.competing_jobs": {
        "CompetingJobSearch": {
            "keep_up": "refresh",
        },
    },
    "collectors.ssh.tracker": {
        "HostTracker": {
            "count": "update",
        },
    },
}
