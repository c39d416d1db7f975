//! Shares the lab's emulated GPUs among processes, as a GPU's kernel driver would.
//!
//! vfio lets one privileged process open a device. This is that process: it hands out mappings of
//! the BAR, allocates from it, and exports dma-bufs. It returns once it listens, and stays behind.

mod bar;
mod card;
mod exporter;
#[path = "../ranges.rs"]
mod ranges;
mod vfio;
#[path = "../wire.rs"]
mod wire;

use std::fs;
use std::io::{self, Error};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::time::Duration;

use card::Card;

/// How often to look whether the dma-bufs of a process that has ended are gone too.
const LINGER: Duration = Duration::from_millis(50);

static CARDS: Mutex<Vec<Card>> = Mutex::new(Vec::new());

fn main() -> io::Result<()> {
    let cards = Card::find_all()?;
    if cards.is_empty() {
        return Err(Error::other(
            "no ivshmem device (1af4:1110): this is for the lab's guests",
        ));
    }
    *CARDS.lock().unwrap() = cards;

    let path = wire::socket_path();
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    if UnixStream::connect(&path).is_ok() {
        return Err(Error::other("a server is running already"));
    }
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o666))?;
    // SAFETY: there is no other thread yet.
    if unsafe { libc::daemon(0, 0) } != 0 {
        return Err(Error::last_os_error());
    }
    fs::write(
        path.with_extension("pid"),
        format!("{}\n", std::process::id()),
    )?;
    for (client, socket) in listener.incoming().flatten().enumerate() {
        std::thread::spawn(move || serve(client, &socket));
    }
    Ok(())
}

fn serve(client: usize, socket: &UnixStream) {
    while let Ok((request, _)) = wire::receive(socket) {
        let (reply, fd) = match answer(client, &request) {
            Ok((words, fd)) => (format!("ok {words}"), fd),
            Err(error) => (format!("error {error}"), None),
        };
        if wire::send(socket, &reply, fd.as_ref()).is_err() {
            break;
        }
    }
    loop {
        let mut cards = CARDS.lock().unwrap();
        let lingering = cards
            .iter_mut()
            .map(|card| card.leave(client))
            .filter(|gone| !gone)
            .count();
        drop(cards);
        if lingering == 0 {
            return;
        }
        std::thread::sleep(LINGER);
    }
}

fn answer(client: usize, request: &str) -> io::Result<(String, Option<OwnedFd>)> {
    let malformed = || Error::other("malformed request");
    let mut words = request.split(' ');
    let verb = words.next().unwrap_or_default();
    let numbers = words
        .map(str::parse)
        .collect::<Result<Vec<u64>, _>>()
        .map_err(|_| malformed())?;
    let mut cards = CARDS.lock().unwrap();
    if verb == "count" {
        return Ok((cards.len().to_string(), None));
    }
    let (&gpu, arguments) = numbers.split_first().ok_or_else(malformed)?;
    let card = cards.get_mut(gpu as usize).ok_or_else(malformed)?;
    Ok(match (verb, arguments) {
        ("open", []) => card.open(client).map(|(facts, fd)| (facts, Some(fd)))?,
        ("available", []) => (card.session()?.available()?.to_string(), None),
        ("alloc", &[len @ 1..=u64::MAX]) => {
            (card.session()?.allocate(client, len)?.to_string(), None)
        }
        ("free", &[offset]) => card
            .session()?
            .free(client, offset)
            .map(|()| (String::new(), None))?,
        ("export", [outside_bar, ranges @ ..]) if ranges.len() % 2 == 0 => {
            let ranges: Vec<_> = ranges.chunks(2).map(|range| [range[0], range[1]]).collect();
            (
                String::new(),
                Some(card.session()?.export(client, &ranges, *outside_bar != 0)?),
            )
        }
        _ => return Err(malformed()),
    })
}
