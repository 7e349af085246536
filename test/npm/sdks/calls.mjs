// Sends one prompt through the providers' SDKs in every way that belay reads, and prints what came back.
// Usage: node calls.mjs BASE_URL PROMPT [NAME...]
import Anthropic from "@anthropic-ai/sdk";
import { GoogleGenAI } from "@google/genai";
import OpenAI from "openai";
import { ResponsesWS } from "openai/resources/responses/ws";

const [base, prompt, ...names] = process.argv.slice(2);
const apiKey = process.env.MODEL_KEY;
const anthropic = new Anthropic({ baseURL: base, apiKey });
const openai = new OpenAI({ baseURL: base + "/v1", apiKey });
const gemini = new GoogleGenAI({ apiKey, httpOptions: { baseUrl: base } });

const chat = { model: "m", max_tokens: 100, messages: [{ role: "user", content: prompt }] };
const input = { model: "m", input: prompt };
const contents = { model: "m", contents: prompt };

const ofMessage = (m) => [m.content[0].text, m.content[1].input];
const ofChat = ({ choices: [{ message: m }] }) => [m.content, JSON.parse(m.tool_calls[0].function.arguments)];
const ofResponse = (r) => [r.output[0].content[0].text, JSON.parse(r.output[1].arguments)];
const ofParts = (parts) => [parts.map((p) => p.text ?? "").join(""), parts.at(-1).functionCall.args];

async function ofEvents(events) {
  let text = "", args = "";
  for await (const e of events) {
    if (e.type === "response.output_text.delta") text += e.delta;
    if (e.type === "response.function_call_arguments.delta") args += e.delta;
    if (e.type === "response.completed" && ofResponse(e.response)[0] === text) return [text, JSON.parse(args)];
  }
}

let socket;
const calls = {
  anthropic: async () => ofMessage(await anthropic.messages.create(chat)),
  "anthropic-stream": async () => ofMessage(await anthropic.messages.stream(chat).finalMessage()),
  chat: async () => ofChat(await openai.chat.completions.create(chat)),
  "chat-stream": async () => ofChat(await openai.chat.completions.stream(chat).finalChatCompletion()),
  responses: async () => ofResponse(await openai.responses.create(input)),
  "responses-stream": async () => ofEvents(await openai.responses.create({ ...input, stream: true })),
  gemini: async () => ofParts((await gemini.models.generateContent(contents)).candidates[0].content.parts),
  "gemini-stream": async () => {
    const parts = [];
    for await (const chunk of await gemini.models.generateContentStream(contents)) parts.push(...chunk.candidates[0].content.parts);
    return ofParts(parts);
  },
  websocket: () =>
    new Promise((resolve, reject) => {
      const events = [];
      socket ??= new ResponsesWS(openai);
      socket.on("error", reject).on("event", (e) => {
        if (events.push(e) && e.type === "response.completed") resolve(ofEvents(events));
      });
      socket.send({ type: "response.create", ...input });
    }),
};

for (const name of names) {
  try {
    console.log(name, JSON.stringify(await calls[name]()));
  } catch (error) {
    console.log(name, "failed:", error.constructor.name, error.message.replaceAll("\n", " "));
  }
}
socket?.close();
