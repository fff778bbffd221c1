use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;

use super::screen::{Action, BanRow, ClientId, ClientRow, NetworkRow, Quota, Screen, Step, Subject, Timeline, Totals};
use super::view;

fn id(client: &[u8]) -> ClientId {
    ClientId { policy: "api".into(), client: client.into() }
}

fn screen(clients: &[&[u8]]) -> Screen {
    let mut screen = Screen::default();
    for (admitted, refused) in [(100, 0), (160, 8)] {
        let totals = Totals { name: "api".into(), limits: "10/min".into(), shadow: false, admitted, refused };
        screen.update_totals(vec![totals], 2.0);
    }
    let row = |client: &&[u8]| ClientRow {
        id: id(client),
        quotas: vec![Quota { limit: "10/min".parse().unwrap(), used: 12 }],
        refused: 3,
        tier: Some("\u{1b}[H".into()),
        banned_for: None,
        overridden: false,
    };
    screen.rows.clients = clients.iter().map(row).collect();
    screen.timeline = Some(Timeline { id: id(clients[0]), window: "1min".parse().unwrap(), counts: vec![0, 5, 7] });
    screen
}

fn drawn(screen: &Screen, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view::draw(frame, screen)).unwrap();
    terminal.backend().buffer().content().iter().map(|cell| cell.symbol()).collect()
}

fn press(screen: &mut Screen, keys: &str) -> Option<Step> {
    keys.chars().map(|key| screen.press(KeyCode::Char(key).into())).last()
}

#[test]
fn shows_rates_and_quotas() {
    let text = drawn(&screen(&[b"203.0.113.7"]), 80, 24);
    for expected in [" 30 ", " 4 ", "203.0.113.7", "12 of 10/min", "rate:api:203.0.113.7", "1min ago"] {
        assert!(text.contains(expected), "{expected}");
    }
}

#[test]
fn no_name_can_command_the_terminal_at_any_size() {
    let mut screen = screen(&["\u{1b}[2J\r\u{9b}\u{202e}".as_bytes(), &[b'x'; 70_000]]);
    screen.press(KeyCode::Char('b').into());
    for (width, height) in [(0, 0), (1, 1), (10, 4), (40, 12), (69, 20), (80, 24), (300, 80)] {
        assert!(!drawn(&screen, width, height).contains(|c: char| c.is_control() || c == '\u{202e}'));
    }
    assert!(drawn(&screen, 120, 24).contains(r"\x1b[2J\r"));
}

#[test]
fn an_order_needs_a_yes_and_stays_with_its_client() {
    let mut screen = screen(&[b"a", b"b"]);
    assert_eq!(press(&mut screen, "rny"), Some(Step::Stay));
    press(&mut screen, "jr");
    screen.rows.clients.reverse();
    assert_eq!(press(&mut screen, "y"), Some(Step::Run(Action::Reset(id(b"b")))));
    assert_eq!(press(&mut screen, "bby"), Some(Step::Run(Action::Ban(Subject::Client(id(b"b")), "1h"))));
}

#[test]
fn a_network_that_stands_out_comes_first_and_two_keys_block_it() {
    let mut screen = screen(&[b"198.51.100.7"]);
    let network = "203.0.113.0/24".parse().unwrap();
    let policy = "api".into();
    screen.rows.networks =
        vec![NetworkRow { network, policy, clients: 250, used: 9000, percent: 85, refused: 0, blocked_for: None }];
    let text = drawn(&screen, 80, 24);
    assert!(text.find("> 203.0.113.0/24").unwrap() < text.find("198.51.100.7").unwrap() && text.contains("85%"));
    assert_eq!(press(&mut screen, "by"), Some(Step::Run(Action::Ban(Subject::Network(network), "1h"))));
    assert_eq!(press(&mut screen, "jry"), Some(Step::Run(Action::Reset(id(b"198.51.100.7")))));
}

#[test]
fn a_ban_is_lifted_from_its_list_and_its_reason_stays_text() {
    let mut screen = screen(&[b"a"]);
    press(&mut screen, "l");
    let subject = Subject::Client(id(b"b"));
    screen.rows.bans = vec![BanRow { subject: subject.clone(), left: u64::MAX, reason: "\u{1b}[2J\u{202e}".into() }];
    for (width, height) in [(0, 0), (10, 4), (80, 24)] {
        assert!(!drawn(&screen, width, height).contains(|c: char| c.is_control() || c == '\u{202e}'));
    }
    assert!(drawn(&screen, 80, 24).contains("forever"));
    assert_eq!(press(&mut screen, "uy"), Some(Step::Run(Action::Unban(subject))));
}
