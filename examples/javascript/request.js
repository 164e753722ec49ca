// Requests a run and waits until it stops. Run `npm install` first.
//
// NATS_URL=... node request.js ID REPO SPEC_FILE [BASE]

import { readFileSync } from "node:fs";
import { DeliverPolicy, jetstream } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";

const STOP_EVENT_TYPES = ["run.delivered", "run.unverified", "run.waiting", "run.halted", "run.cancelled"];
const [runId, repo, specPath, base] = process.argv.slice(2);

// This client does not read credentials from the URL.
const url = new URL(process.env.NATS_URL);
const [user, pass] = [url.username, url.password].map(decodeURIComponent);
const credentials = pass ? { user, pass } : { token: user || undefined };
const client = await connect({ servers: url.host, ...credentials });
const jetStream = jetstream(client);
const ack = await jetStream.publish(
  "project.requested",
  JSON.stringify({ id: runId, repo, spec: readFileSync(specPath, "utf8"), base }),
);

// Start at the last event, so that a run that has already stopped is reported immediately.
const consumer = await jetStream.consumers.get(ack.stream, {
  filter_subjects: [`shipfold.run.${runId}.run.*`, `shipfold.rejected.${runId}`],
  deliver_policy: DeliverPolicy.Last,
});
for await (const message of await consumer.consume()) {
  const event = message.json();
  // A very large event is stored as a blob reference, which has no type field.
  const eventType = event.type ?? message.subject.split(".").slice(3).join(".");
  const isRejected = eventType === "project.rejected" && message.seq > ack.seq;
  if (STOP_EVENT_TYPES.includes(eventType) || isRejected) {
    console.log(eventType, event.reason ?? event.branch ?? "");
    process.exitCode = eventType === "run.delivered" ? 0 : 1;
    break;
  }
}
await client.close();
