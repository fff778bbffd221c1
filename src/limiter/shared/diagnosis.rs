//! Tells an error that no waiting will end from an outage, and says what to do about it.

use redis::{ErrorKind, RedisError};

use crate::limiter::StoreError;

const PERMISSIONS: &str = "give the user the ACL in docs/fleets.md, for the keys under `store.prefix`";
const LOGIN: &str = "check `store.user` and `store.password`, and with sentinels `store.sentinel_password`";

/// What the error's code or text contains, the cause, and the cure.
const PERMANENT: [(&str, &str, &str); 12] = [
    ("WRONGPASS", "it rejects the user or the password", LOGIN),
    ("invalid password", "it rejects the password", LOGIN),
    ("NOAUTH", "it needs a password", LOGIN),
    ("without any password configured", "it has no password", "remove `store.password`, or name the `store.user`"),
    ("NOPERM", "the user lacks a permission", PERMISSIONS),
    ("unexpected symbol near '#'", "its version is too old", "use Redis 7 or later, or Valkey"),
    ("unknown command", "it lacks a command that weirgate needs", "use a server that allows Lua scripts and SCAN"),
    ("refused to switch database", "it has no such database", "change the number at the end of `store.url`"),
    ("cluster support disabled", "it is not a Cluster", "start `store.url` with redis:// or rediss://"),
    ("protected mode", "it is in protected mode", "give it a password, and set `store.password`"),
    ("invalid peer certificate", "its certificate is not trusted", "check the host's name, and `store.ca_file`"),
    ("CertificateRequired", "it needs a client certificate", "set `store.cert_file` and `store.key_file`"),
];

impl From<RedisError> for StoreError {
    fn from(error: RedisError) -> Self {
        let said = error.to_string();
        let is_found = |sign: &str| error.code() == Some(sign) || said.contains(sign);
        match PERMANENT.iter().find(|(sign, ..)| is_found(sign)) {
            // The server's answer to a login may quote it.
            Some((_, cause, cure)) if error.kind() == ErrorKind::AuthenticationFailed => unusable(cause, cure),
            Some((_, cause, cure)) => unusable(&format!("{cause} ({said})"), cure),
            None if said.contains("Parse error at") => {
                unusable("it does not speak the Redis protocol", "check the host and the port in `store.url`")
            }
            None if error.code() == Some("LATE") => Self::Late,
            None => Self::Failed(said),
        }
    }
}

pub(super) fn refused_commands(commands: &[String]) -> StoreError {
    unusable(&format!("it refuses {} in scripts", commands.join(", ")), PERMISSIONS)
}

pub(super) fn unusable(cause: &str, cure: &str) -> StoreError {
    StoreError::Unusable(format!("{cause}: {cure}"))
}
