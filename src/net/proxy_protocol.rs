//! The PROXY protocol, versions 1 and 2, by which a TCP balancer names its client.

use std::io;
use std::net::IpAddr;

use ppp::{v1, v2};
use tokio::io::AsyncReadExt;

use super::Stream;

const V2_FIXED_PART: usize = 16;
const V1_LONGEST: usize = 107;

/// Reads the header and not a byte more. `None` is a balancer's own health check, which names nobody.
pub(super) async fn read_header(stream: &mut Stream) -> io::Result<Option<IpAddr>> {
    let invalid = || io::Error::new(io::ErrorKind::InvalidData, "expected a PROXY protocol header");
    // The shortest header of either version is "PROXY UNKNOWN\r\n".
    let mut header = vec![0; V2_FIXED_PART - 1];
    stream.read_exact(&mut header).await?;
    let source: Option<IpAddr> = if header.starts_with(v2::PROTOCOL_PREFIX) {
        header.push(stream.read_u8().await?);
        header.resize(V2_FIXED_PART + usize::from(u16::from_be_bytes([header[14], header[15]])), 0);
        stream.read_exact(&mut header[V2_FIXED_PART..]).await?;
        let parsed = v2::Header::try_from(header.as_slice()).map_err(|_| invalid())?;
        match (parsed.command, parsed.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => Some(addresses.source_address.into()),
            (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => Some(addresses.source_address.into()),
            _ => None,
        }
    } else {
        while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < V1_LONGEST {
            header.push(stream.read_u8().await?);
        }
        match v1::Header::try_from(header.as_slice()).map_err(|_| invalid())?.addresses {
            v1::Addresses::Tcp4(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Tcp6(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Unknown => None,
        }
    };
    Ok(source.map(|ip| ip.to_canonical()))
}
