// Sends a request for each key on a line of standard input, all at once, and prints their statuses on one line.
// Arguments: the URL, and any certificate to trust. It keeps its connection until GOAWAY, and retries nothing.
// A request that GOAWAY kept from starting (RFC 9113, 8.7) has the status 0.
const fs = require("node:fs");
const http2 = require("node:http2");
const { once } = require("node:events");

const [url, certificate] = process.argv.slice(2);

async function ask(session, key) {
  const stream = session.request({ key });
  try {
    const [[headers]] = await Promise.all([once(stream, "response"), once(stream.resume(), "end")]);
    return headers[":status"];
  } catch (error) {
    if (stream.rstCode === http2.constants.NGHTTP2_REFUSED_STREAM) return 0;
    throw error;
  }
}

async function main() {
  let session;
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    if (!session || session.closed) {
      session = http2.connect(url, certificate ? { ca: fs.readFileSync(certificate) } : {});
      await once(session, "connect");
    }
    console.log((await Promise.all(line.split(" ").map((key) => ask(session, key)))).join(" "));
  }
  session?.close();
}

main();
