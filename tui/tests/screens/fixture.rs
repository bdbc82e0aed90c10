//! A small server's profile, and a harness that presses keys and captures the screen.

use attach_tui::model::*;
use attach_tui::{App, Screen, Theme};
use crossterm::event::{Event, KeyCode, KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub const FUNCTIONS: [(&str, ProbeStatus); 12] = [
    ("main", ProbeStatus::Timed),
    ("serve", ProbeStatus::Timed),
    ("parse", ProbeStatus::Timed),
    ("void db::Table<std::pair<int, std::string>, 4>::insert<int>(std::string const&, int)", ProbeStatus::Timed),
    ("hash", ProbeStatus::Unpatched),
    ("reply", ProbeStatus::Timed),
    ("strlen", ProbeStatus::Counted),
    ("janitor", ProbeStatus::Timed),
    ("parse_config", ProbeStatus::Off),
    ("tiny", ProbeStatus::Skipped),
    ("rotate_left", ProbeStatus::Off),
    ("[kernel]", ProbeStatus::Off),
];

pub fn find_function(name: &str) -> FunctionIndex {
    FunctionIndex(FUNCTIONS.iter().position(|(full, _)| full.contains(name)).unwrap() as u32)
}

pub fn make_timed_stats(calls: u64, total_ms: u64, self_ms: u64) -> RowStats {
    let total_ns = total_ms * 1_000_000;
    let self_ns = self_ms * 1_000_000;
    let mean_ns = total_ns / calls;
    RowStats {
        calls,
        total_ns,
        self_ns,
        mean_ns,
        p50_ns: mean_ns * 9 / 10,
        p99_ns: mean_ns * 4,
        max_ns: mean_ns * 70,
        timed: true,
        ..RowStats::default()
    }
}

pub fn make_snapshot(parse_ms: u64) -> Snapshot {
    let waiting = |self_ns| RowStats {
        total_ns: 10_000_000_000,
        self_ns,
        running_ns: Some(10_000_000_000),
        ..RowStats::default()
    };
    let rows = [
        (0, "main", waiting(1_000_000_000)),
        (1, "serve", make_timed_stats(50_000, 6_500 + parse_ms, 500)),
        (2, "parse", make_timed_stats(50_000, parse_ms, parse_ms)),
        (3, "strlen", RowStats { calls: 1_250_000, calls_estimated: true, ..RowStats::default() }),
        (2, "insert", make_timed_stats(20_000, 5_000, 1_000)),
        (5, "hash", RowStats { times_estimated: true, ..make_timed_stats(4_000_000, 4_000, 4_000) }),
        (2, "reply", make_timed_stats(50_000, 1_000, 1_000)),
        (0, "janitor", waiting(10_000_000_000)),
    ];
    let mut tree = TreeBuilder::default();
    let mut nodes = vec![NodeId::ROOT];
    for (parent, name, stats) in rows {
        nodes.push(tree.add(nodes[parent], find_function(name), stats));
    }
    Snapshot {
        functions: FUNCTIONS
            .iter()
            .map(|(name, _)| FunctionLabel::new(name.to_string(), "server".into(), get_kind(name)))
            .collect(),
        probes: FUNCTIONS.iter().map(|&(_, probe)| probe).collect(),
        tree: tree.finish(Weighting::BusyWallTime),
        function_stats: rows.iter().map(|&(_, name, stats)| (find_function(name), stats)).collect(),
        span_ns: 10_000_000_000,
        scopes: vec![
            (ScopeFilter::Thread(4242), "server (4242)".into()),
            (ScopeFilter::Thread(4243), "janitor (4243)".into()),
        ],
        has_calls: true,
        ..Snapshot::default()
    }
}

fn get_kind(name: &str) -> LabelKind {
    match name {
        "rotate_left" => LabelKind::Inlined,
        "[kernel]" => LabelKind::Synthetic,
        _ => LabelKind::Function,
    }
}

/// The server's sampled stacks, with `percent_ms` milliseconds of CPU time for each percent.
pub fn make_cpu_snapshot(percent_ms: u64) -> Snapshot {
    let cpu = |total: u64, own: u64, stats| RowStats {
        cpu_total_ns: total * percent_ms * 1_000_000,
        cpu_self_ns: own * percent_ms * 1_000_000,
        ..stats
    };
    let rows = [
        (0, "main", cpu(100, 2, RowStats { running_ns: Some(10_000_000_000), ..RowStats::default() })),
        (1, "serve", cpu(98, 3, make_timed_stats(50_000, 9_500, 500))),
        (2, "parse", cpu(15, 5, make_timed_stats(50_000, 1_500, 500))),
        (3, "strlen", cpu(10, 10, RowStats { calls: 1_250_000, ..RowStats::default() })),
        (2, "insert", cpu(55, 5, make_timed_stats(20_000, 5_000, 1_000))),
        (5, "hash", cpu(50, 16, RowStats { calls: 31_000, calls_estimated: true, ..RowStats::default() })),
        (6, "rotate_left", cpu(34, 34, RowStats::default())),
        (2, "reply", cpu(25, 1, make_timed_stats(50_000, 2_500, 2_500))),
        (8, "[kernel]", cpu(24, 24, RowStats::default())),
    ];
    let mut tree = TreeBuilder::default();
    let mut nodes = vec![NodeId::ROOT];
    for (parent, name, stats) in rows {
        nodes.push(tree.add(nodes[parent], find_function(name), stats));
    }
    let waiting = |count, names: &str, stack: &[&str]| WaitingThreads {
        count,
        names: names.into(),
        stack: stack.iter().map(|name| find_function(name)).collect(),
    };
    Snapshot {
        tree: tree.finish(Weighting::CpuTime),
        function_stats: rows.iter().map(|&(_, name, stats)| (find_function(name), stats)).collect(),
        can_switch_time_basis: true,
        waiting_threads: vec![waiting(4, "worker", &["serve", "reply"]), waiting(1, "janitor", &["janitor"])],
        ..make_snapshot(2_500)
    }
}

pub fn make_sampled_status() -> Status {
    Status {
        sampler: Some(SamplerLabel { name: "perf".into(), rate_hz: 999 }),
        cpu_usage: Some(0.9),
        sample_count: 9_000,
        unpatched: 1,
        overhead: Some(0.012),
        overhead_estimated: false,
        ..make_status()
    }
}

pub fn make_status() -> Status {
    Status {
        process: "server (4242)".into(),
        elapsed: Duration::from_secs(10),
        timed: 7,
        counted: 1,
        skipped: 1,
        events_per_second: 1_234_567.0,
        overhead: Some(0.031),
        has_output: true,
        phase: Phase::Live,
        overhead_estimated: true,
        ..Status::default()
    }
}

fn make_detail(focus: Focus, view_data: ViewData, is_sampled: bool) -> Detail {
    let edge = |name, calls, total_ms: u64, site: &str| CallEdge {
        function: find_function(name),
        stats: RowStats {
            calls,
            total_ns: total_ms * 1_000_000,
            cpu_total_ns: total_ms * 1_000_000,
            ..RowStats::default()
        },
        sites: vec![site.into()],
    };
    let path = |depth, name, calls, total_ns, typical_calls, typical_ns| SlowCallRow {
        depth,
        kind: SlowCallRowKind::Timed,
        function: find_function(name),
        calls,
        total_ns,
        typical_calls,
        typical_ns,
    };
    let slow = |start_ns, duration_ns| SlowCallDetail {
        start_ns,
        duration_ns,
        thread: "server (4242)".into(),
        arguments: "request=\"KEYS *\" → 0".into(),
        rows: vec![
            path(0, "serve", 1, duration_ns, 1.0, 160_000),
            path(1, "parse", 1, 52_000, 1.0, 45_000),
            path(1, "insert", 1, duration_ns - 90_000, 0.4, 0),
            path(2, "hash", 9_000, duration_ns - 200_000, 80.0, 72_000),
            path(1, "reply", 1, 17_000, 1.0, 18_000),
            SlowCallRow { kind: SlowCallRowKind::Sampled, ..path(1, "strlen", 0, 12_000, 0.0, 9_000) },
            SlowCallRow { kind: SlowCallRowKind::Unexplained, ..path(1, "serve", 0, 9_000, 0.0, 2_000) },
        ],
        incomplete: false,
    };
    Detail {
        reason: (focus.function == find_function("tiny")).then(|| "Skipped: it is shorter than a jump".into()),
        source_covers_other_paths: is_sampled && !focus.path.is_empty(),
        focus,
        view_data,
        histogram: (0..)
            .zip([40, 900, 300, 60, 0, 0, 2])
            .map(|(step, calls)| HistogramBar { low_ns: 500 << step, high_ns: (1000 << step) - 1, calls })
            .collect(),
        history: (0..40)
            .map(|second| HistoryPoint {
                calls_per_second: 100.0 * f64::from(second),
                mean_ns: if second == 25 { 9000 } else { 1000 },
            })
            .collect(),
        source: Some(SourceExcerpt {
            file: "src/server.c".into(),
            line: 120,
            rows: (120..)
                .zip([
                    "int f(void) {",
                    "    int sum = 0;",
                    "    prepare();",
                    "    check();",
                    "    while (more())",
                    "        sum += next();",
                    "    return sum;",
                ])
                .zip([0.0, 0.01, 0.0, 0.0, 0.08, 0.25, 0.0])
                .map(|((line, text), share)| SourceRow {
                    line,
                    text: Some(text.into()),
                    cpu_share: if is_sampled { share } else { 0.0 },
                })
                .collect(),
        }),
        extra_stats: Vec::new(),
        callers: vec![edge("main", 50_000, 9_000, "main.c:31")],
        callees: vec![edge("insert", 20_000, 5_000, "server.c:124"), edge("parse", 50_000, 2_500, "server.c:121")],
        slowest: vec![Arc::new(slow(7_250_000_000, 12_600_000)), Arc::new(slow(1_500_000_000, 4_000_000))],
    }
}

pub fn make_threads() -> Vec<ThreadRow> {
    let frame = |name: &str, location: &str, inlined| FrameRow {
        name: name.into(),
        location: location.into(),
        inlined,
        in_runtime: location == "libc.so.6",
    };
    let stuck = |tid, name: &str, owner| ThreadRow {
        tid,
        name: name.into(),
        state: "in futex".into(),
        waits_for: Some(format!("waits for a mutex held by {owner}")),
        deadlocked: true,
        frames: vec![
            frame("pthread_mutex_lock", "libc.so.6", false),
            frame("lock", "lock.h:9", true),
            frame("serve", "server.c:88", false),
        ],
    };
    let free = ThreadRow {
        tid: 4241,
        name: "timer".into(),
        state: "running".into(),
        frames: vec![frame("tick", "timer.c:5", false)],
        ..ThreadRow::default()
    };
    vec![free, stuck(4242, "server", 4243), stuck(4243, "janitor", 4242)]
}

/// Draws `screen` on a test terminal, and returns the cells and their text.
pub fn draw(screen: &mut impl Screen, (width, height): (u16, u16)) -> (Buffer, String) {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame.buffer_mut())).unwrap();
    let buffer = terminal.backend().buffer().clone();
    let line = |y| (0..width).map(|x| buffer[(x, y)].symbol()).collect::<String>().trim_end().to_owned();
    let text = (0..height).map(line).collect::<Vec<_>>().join("\n");
    (buffer, text)
}

/// Arrow characters map to the arrow keys.
pub fn make_key_event(typed: char) -> Event {
    let named = [
        ('\n', KeyCode::Enter),
        ('\t', KeyCode::Tab),
        ('\x1b', KeyCode::Esc),
        ('←', KeyCode::Left),
        ('→', KeyCode::Right),
        ('↓', KeyCode::Down),
    ];
    Event::Key(named.iter().find(|(c, _)| *c == typed).map_or(KeyCode::Char(typed), |&(_, code)| code).into())
}

pub struct Harness {
    pub app: App,
    pub size: (u16, u16),
    pub subscription: Subscription,
    /// All commands but `Subscription`.
    pub commands: Vec<Command>,
    sent: mpsc::Receiver<Command>,
    is_sampled: bool,
}

impl Harness {
    pub fn new() -> Self {
        Self::with_snapshot(make_snapshot(2_500), Theme::Colour)
    }

    pub fn with_snapshot(snapshot: Snapshot, theme: Theme) -> Self {
        let (commands, sent) = mpsc::channel();
        let mut harness = Self {
            app: App::new(theme, commands),
            size: (80, 24),
            subscription: Subscription::default(),
            commands: Vec::new(),
            sent,
            is_sampled: snapshot.tree.is_cpu_time(),
        };
        let status = if harness.is_sampled { make_sampled_status() } else { make_status() };
        harness.update(Update::Status(status)).update(Update::Snapshot(snapshot.into()));
        harness
    }

    /// Responds to the interface's commands, and draws.
    fn process_commands(&mut self) -> &mut Self {
        while let Ok(command) = self.sent.try_recv() {
            match command {
                Command::Subscription(subscription) => {
                    let answer = subscription.focus.clone().map(|focus| {
                        Update::Detail(make_detail(focus, subscription.view_data, self.is_sampled).into())
                    });
                    if let Some(answer) = answer {
                        self.app.update(answer);
                    }
                    self.subscription = subscription;
                }
                other => self.commands.push(other),
            }
        }
        self.screen();
        self
    }

    pub fn update(&mut self, update: Update) -> &mut Self {
        self.app.update(update);
        self.process_commands()
    }

    pub fn press_keys(&mut self, keys: &str) -> &mut Self {
        for typed in keys.chars() {
            self.app.input(&make_key_event(typed));
            self.process_commands();
        }
        self
    }

    /// Clicks where `text` first appears.
    pub fn click(&mut self, text: &str) -> &mut Self {
        let screen = self.screen();
        let location = |(row, line): (u16, &str)| Some((line[..line.find(text)?].chars().count() as u16, row));
        let (column, row) = (0..).zip(screen.lines()).find_map(location).unwrap();
        let kind = MouseEventKind::Down(MouseButton::Left);
        self.app.input(&Event::Mouse(MouseEvent { kind, column, row, modifiers: KeyModifiers::NONE }));
        self.process_commands()
    }

    pub fn screen(&mut self) -> String {
        draw(&mut self.app, self.size).1
    }

    pub fn selected(&self) -> FunctionIndex {
        self.subscription.focus.as_ref().unwrap().function
    }

    pub fn find_line(&mut self, text: &str) -> Option<usize> {
        self.screen().lines().take_while(|line| !line.starts_with('╰')).position(|line| line.contains(text))
    }
}
