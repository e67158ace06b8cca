// Continues several prompts at once, with Decode and Prefill. It needs nothing of tokenloom but shard.proto.
//
//   node client.js HOST:PORT [IDS...]      each IDS is a prompt, such as 504,3575,282; API_KEY holds any key
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/tokenloom_proto/v1/shard.proto", import.meta.url));
const definition = loader.loadSync(proto, { longs: Number, enums: String, defaults: true });
const { Shard } = grpc.loadPackageDefinition(definition).tokenloom.v1;

const [address = "127.0.0.1:50051", ...prompts] = process.argv.slice(2);
const shard = new Shard(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
const metadata = new grpc.Metadata();
if (process.env.API_KEY) metadata.set("authorization", `Bearer ${process.env.API_KEY}`);

const sequences = (prompts.length ? prompts : ["504,3575,282,4649,314"]).map((ids, id) => ({
  id,
  promptIds: ids.split(",").map(Number),
  stopping: { maxNewTokens: 8 },
}));
const unfinished = new Map(sequences.map(({ id }) => [id, []]));

const stream = shard.Decode({}, metadata);
for await (const { handle, outputs } of stream) {
  if (handle) await promisify(shard.Prefill).call(shard, { handle, sequences }, metadata);
  for (const { id, tokens, finish } of outputs) {
    unfinished.get(id).push(...tokens.map((token) => token.id));
    if (finish) {
      console.log(JSON.stringify({ id, tokens: unfinished.get(id), ...finish }));
      unfinished.delete(id);
    }
  }
  if (!unfinished.size) break;
}
stream.on("error", () => {}).cancel(); // a cancelled call ends with the status CANCELLED
shard.close();
