// An ordinary program for E2B. It prints what it saw.
import { Sandbox, Template, Volume } from "e2b";

const seen = {};
const label = { run: process.argv[2] };
const volume = await Volume.create(label.run);
await volume.writeFile("/greeting", "from a volume");
const sandbox = await Sandbox.create({
  metadata: label,
  envs: { WHO: "node" },
  volumeMounts: { "/data": volume },
});
try {
  const { commands, files, pty } = sandbox;
  seen.command = (await commands.run("echo $WHO; cat /data/greeting")).stdout;
  seen.exitCode = await commands.run("exit 4").catch((error) => error.exitCode);
  seen.timeout = await commands.run("sleep 99", { timeoutMs: 1000 }).catch((error) => error.name);

  const cat = await commands.run("cat", { background: true, stdin: true });
  await commands.sendStdin(cat.pid, "typed");
  await commands.closeStdin(cat.pid);
  seen.stdin = (await cat.wait()).stdout;

  let shown = "";
  const onData = (data) => (shown += Buffer.from(data));
  const terminal = await pty.create({ cols: 91, rows: 17, onData });
  await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  seen.terminal = shown.includes("17 91");

  let onChange;
  const change = new Promise((resolve) => (onChange = resolve));
  const watch = await files.watchDir("/tmp", onChange);
  await files.write([{ path: "/tmp/é", data: "one" }, { path: "dir/two", data: "two" }]);
  seen.change = (await change).name;
  await watch.stop();
  seen.listed = (await files.list("dir")).map((entry) => [entry.name, entry.size, entry.owner]);
  seen.signed = await (await fetch(await sandbox.downloadUrl("/tmp/é"))).text();
  seen.missing = await files.read("absent").catch((error) => error.name);

  await sandbox.pause();
  const listed = await Sandbox.list({ query: { metadata: label } }).nextItems();
  seen.paused = [await sandbox.isRunning(), listed.map((info) => info.state)];
  const resumed = await Sandbox.connect(sandbox.sandboxId);
  seen.resumed = await resumed.files.read("dir/two");
  seen.cpus = (await resumed.getMetrics())[0].cpuCount;

  const template = Template({ fileContextPath: "." }).fromTemplate("base").copy("context", "copied");
  await Template.build(template, label.run, { cpuCount: 1, memoryMB: 512 });
  const built = await Sandbox.create(label.run);
  seen.built = await built.files.read("copied");
  await built.kill();
} finally {
  await sandbox.kill();
  await Volume.destroy(volume.volumeId);
}
console.log(JSON.stringify(seen));
