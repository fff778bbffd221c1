//! HTTP/1 by hand, for either end of a connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use super::PATIENCE;

pub trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

#[derive(Clone, Debug, Default)]
pub struct Message {
    /// The request line or the status line.
    pub line: String,
    /// With names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub trailers: Vec<(String, String)>,
}

impl Message {
    pub fn status(&self) -> u16 {
        self.target().parse().unwrap()
    }

    pub fn target(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers.iter().filter(|(found, _)| found == name).map(|(_, value)| value.as_str()).collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub struct Wire(pub BufReader<Box<dyn Socket>>);

impl Wire {
    pub fn connect(address: &str) -> Self {
        let Some(path) = address.strip_prefix("unix:") else { return Self::tcp(TcpStream::connect(address).unwrap()) };
        let stream = UnixStream::connect(path).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self::over(stream)
    }

    pub fn tcp(stream: TcpStream) -> Self {
        // These fail on some systems if the peer has gone already, which the first read will show.
        let _ = (stream.set_read_timeout(Some(PATIENCE)), stream.set_nodelay(true));
        Self::over(stream)
    }

    pub fn over(socket: impl Socket + 'static) -> Self {
        Self(BufReader::new(Box::new(socket)))
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// `request` is a method and a target, such as `GET /a`; each header is a whole line.
    pub fn send(&mut self, request: &str, headers: &[&str], body: &[u8]) -> &mut Self {
        let mut head = format!("{request} HTTP/1.1\r\n");
        if !headers.iter().any(|header| header.starts_with("Host:")) {
            head += "Host: api.test\r\n";
        }
        headers.iter().for_each(|header| head += &format!("{header}\r\n"));
        if !body.is_empty() {
            head += &format!("Content-Length: {}\r\n", body.len());
        }
        self.write([head.as_bytes(), b"\r\n", body].concat())
    }

    pub fn ask(&mut self, request: &str, headers: &[&str], body: &[u8]) -> Message {
        self.send(request, headers, body);
        if request.starts_with("HEAD ") { self.head().unwrap() } else { self.read().unwrap() }
    }

    /// Answers with a body, and leaves the connection open.
    pub fn reply(&mut self, status: &str, headers: &[&str], body: &[u8]) {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let head = format!("HTTP/1.1 {status} Status\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        let _ = self.0.get_mut().write_all(&[head.as_bytes(), body].concat());
    }

    pub fn line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line)?;
        Ok(String::from_utf8_lossy(line.strip_suffix(b"\r\n").ok_or(io::ErrorKind::UnexpectedEof)?).into())
    }

    fn fields(&mut self) -> io::Result<Vec<(String, String)>> {
        let mut fields = Vec::new();
        while let Some((name, value)) = self.line()?.split_once(':') {
            fields.push((name.to_lowercase(), value.trim().into()));
        }
        Ok(fields)
    }

    pub fn head(&mut self) -> io::Result<Message> {
        Ok(Message { line: self.line()?, headers: self.fields()?, ..Message::default() })
    }

    pub fn bytes(&mut self, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Empty for the last one.
    pub fn chunk(&mut self) -> io::Result<Vec<u8>> {
        let size = usize::from_str_radix(&self.line()?, 16).unwrap();
        let data = self.bytes(size)?;
        if size > 0 {
            assert_eq!(self.line()?, "");
        }
        Ok(data)
    }

    pub fn body_of(&mut self, mut message: Message) -> io::Result<Message> {
        if message.header("transfer-encoding").is_some() {
            while let data @ [_, ..] = self.chunk()?.as_slice() {
                message.body.extend_from_slice(data);
            }
            message.trailers = self.fields()?;
        } else if let Some(length) = message.header("content-length") {
            message.body = self.bytes(length.parse().unwrap())?;
        } else if message.line.starts_with("HTTP/") && !matches!(message.status(), 100..200 | 204 | 304) {
            self.0.read_to_end(&mut message.body)?;
        }
        Ok(message)
    }

    pub fn read(&mut self) -> io::Result<Message> {
        self.head().and_then(|head| self.body_of(head))
    }

    /// Waits for the peer's next move, and says whether it was to close.
    pub fn is_closed(&mut self) -> bool {
        match self.0.fill_buf() {
            Ok(unread) => unread.is_empty(),
            Err(error) => !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut),
        }
    }
}
