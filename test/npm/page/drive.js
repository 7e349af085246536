// Uses the page of `belay watch --web` as a person would, with a virtual passkey. Run by cmd/belay's tests.
// With SCREENSHOTS set to a folder, it saves pictures there.
const assert = require("node:assert");
const { chromium } = require("playwright-core");
const [executablePath, url, hostileName] = process.argv.slice(2);

(async () => {
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic", "--disable-sync"] });
  try {
    const page = await browser.newPage({ viewport: { width: 1280, height: 800 } });
    page.setDefaultTimeout(60_000);
    const errors = [];
    page.on("pageerror", error => errors.push(error.message));
    page.on("console", message => message.type() === "error" && errors.push(message.text()));
    const picture = name => process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png` });
    const button = (name, within = page) => within.getByRole("button", { name, exact: true });
    const told = text => page.getByRole("status").filter({ hasText: text });
    // A yes is ignored just after a question appears.
    const clickUntil = async (name, text) => {
      for (let tries = 0; tries < 60 && !(await told(text).count()); tries++) {
        await button(name).click();
        await told(text).waitFor({ timeout: text.startsWith("Allowed") ? 60_000 : 500 }).catch(() => {});
      }
      await told(text).waitFor();
    };

    const devtools = await page.context().newCDPSession(page);
    await devtools.send("WebAuthn.enable");
    await devtools.send("WebAuthn.addVirtualAuthenticator", {
      options: { protocol: "ctap2", transport: "internal", hasResidentKey: true, hasUserVerification: true, isUserVerified: true },
    });

    await page.goto(url);
    await page.locator(".question").getByText("write " + hostileName).waitFor();
    await picture("question");
    await clickUntil("Allow once", "Add a passkey first");
    await button("Add a passkey").click();
    await button("Add a passkey").waitFor({ state: "hidden" });
    const first = await page.locator(".question").elementHandle();
    await clickUntil("Allow once", "Allowed once");
    await first.waitForElementState("hidden");
    await button("Reject").click();
    await told("Rejected once").waitFor();

    const step = page.locator("#steps .card", { hasText: "main.go" });
    await step.getByText("read .env").waitFor();
    await button("Diff", step).click();
    await page.locator("dialog").getByText("+<b>new line</b>").waitFor();
    await page.emulateMedia({ colorScheme: "dark" });
    await picture("diff");
    await button("Close").click();
    await button("Undo", step).click();
    await button("Undo", page.locator("dialog")).click();
    await told("Undid step").waitFor();
    await picture("undone");

    assert.equal(await page.locator("img, pre b, code b").count(), 0, "text from the sandbox became markup");
    assert.deepEqual(errors, []);
  } finally {
    await browser.close();
  }
})();
