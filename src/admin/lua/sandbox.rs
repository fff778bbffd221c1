//! The Lua state in which scripts run. `prelude.lua` builds what they see; this gives it its Rust half.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use mlua::chunk::ChunkMode;
use mlua::{Function, HookTriggers, Lua, LuaOptions, LuaString, MultiValue, StdLib, Table, Value, VmState};

use super::budget::{Meter, Overrun};
use super::{convert, json, pattern};
use crate::admin::limits::{SCRIPT_HOLDING_LOGS, ScriptBudget};
use crate::admin::protocol::{Args, Error, Protocol, Reply, Result, args};

const CHUNK_NAME: &str = "@user_script";

pub struct Sandbox {
    lua: Lua,
    /// The globals that scripts see.
    environment: Table,
    /// The prelude's `run`.
    runner: Function,
    meter: Rc<Meter>,
    /// Lua's memory after the last full collection.
    baseline: Cell<usize>,
}

pub struct Invocation<'a> {
    pub function: &'a Function,
    pub sha: &'a str,
    pub keys: Args<'a>,
    pub args: Args<'a>,
    pub budget: ScriptBudget,
}

impl From<mlua::Error> for Error {
    fn from(error: mlua::Error) -> Self {
        format!("ERR {}", describe(&error)).into()
    }
}

/// The cause alone, without mlua's wrappers and tracebacks.
fn describe(error: &mlua::Error) -> String {
    match error {
        mlua::Error::CallbackError { cause, .. } => describe(cause),
        mlua::Error::RuntimeError(message) | mlua::Error::MemoryError(message) => message.clone(),
        mlua::Error::SyntaxError { message, .. } => format!("Error compiling script (new function): {message}"),
        other => other.to_string(),
    }
}

pub fn sha1(text: &[u8]) -> String {
    sha1_smol::Sha1::from(text).digest().to_string()
}

fn host_functions(lua: &Lua, meter: &Rc<Meter>) -> mlua::Result<Table> {
    let host = lua.create_table()?;
    host.set("sha1hex", lua.create_function(|_, text: LuaString| Ok(sha1(&text.as_bytes())))?)?;
    host.set("null", Value::NULL)?;
    let log = |_: &Lua, message: LuaString| {
        tracing::debug!(text = %message.as_bytes().escape_ascii(), "script log");
        Ok(())
    };
    host.set("log", lua.create_function(log)?)?;
    let current_line = |lua: &Lua, ()| {
        let line_at = |level| {
            lua.inspect_stack(level, |at| {
                at.current_line().filter(|_| at.source().source.as_deref() == Some(CHUNK_NAME))
            })
        };
        Ok((0..32).map_while(line_at).flatten().next())
    };
    host.set("current_line", lua.create_function(current_line)?)?;
    let own = meter.clone();
    // Turns what `pcall` caught into what the script may see, or fails if the script may not go on.
    let caught = move |lua: &Lua, error: Value| {
        let error = match error {
            Value::Error(ref error) if let Some(reply) = error.downcast_ref::<Error>() => {
                Value::Table(lua.create_table_from([("err", reply.text())])?)
            }
            Value::Error(error) => Value::String(lua.create_string(describe(&error))?),
            other => other,
        };
        if matches!(&error, Value::String(text) if text == "not enough memory") {
            own.stop(Overrun::Memory);
        }
        own.check().map(|()| error)
    };
    host.set("caught", lua.create_function(caught)?)?;
    let own = meter.clone();
    host.set("find", lua.create_function(move |lua, args| pattern::find(lua, &own, args))?)?;
    let own = meter.clone();
    host.set("encode", lua.create_function(move |_, value| json::encode(&value, &own))?)?;
    let own = meter.clone();
    host.set("decode", lua.create_function(move |lua, text| json::decode(lua, &text, &own))?)?;
    let bits = |_: &Lua, (operator, a, b): (u8, f64, f64)| {
        let a = a as i64 as i32;
        let b = b as i64 as i32;
        Ok([a & b, a | b, a ^ b, a << (b & 31), (a as u32 >> (b & 31)) as i32, a >> (b & 31)]
            .get(usize::from(operator))
            .copied())
    };
    host.set("bits", lua.create_function(bits)?)?;
    Ok(host)
}

impl Sandbox {
    pub fn new() -> Result<Self> {
        let lua = Lua::new_with(StdLib::TABLE | StdLib::STRING | StdLib::MATH, LuaOptions::new())?;
        let meter = Rc::new(Meter::new());
        let prelude = lua.load(include_str!("prelude.lua")).set_name("=prelude");
        let (environment, runner) = prelude.call(host_functions(&lua, &meter)?)?;
        Ok(Self { baseline: lua.used_memory().into(), lua, environment, runner, meter })
    }

    pub fn compile(&self, source: &[u8]) -> Result<Function> {
        // Bytecode can break out of the interpreter, and Lua 5.1 knows it by its first byte alone.
        if source.starts_with(b"\x1b") {
            return Err("ERR Error compiling script (new function): bytecode is not accepted".into());
        }
        let chunk = self.lua.load(source).set_name(CHUNK_NAME).set_mode(ChunkMode::Text);
        Ok(chunk.set_environment(self.environment.clone()).into_function()?)
    }

    pub fn time_spent(&self) -> Duration {
        self.meter.spent()
    }

    pub fn run(
        &self,
        invocation: Invocation,
        run_command: impl FnMut(Args, &mut Reply) -> Result,
        reply: &mut Reply,
    ) -> Result {
        let lua = &self.lua;
        let meter = self.meter.clone();
        let budget = invocation.budget;
        meter.start(budget);
        lua.set_memory_limit(lua.used_memory() + budget.memory)?;
        let triggers = HookTriggers::new().every_nth_instruction(budget.instructions_per_check);
        lua.set_hook(triggers, move |_, _| meter.check().map(|()| VmState::Continue))?;
        let result = self.call(&invocation, run_command, reply);
        lua.remove_hook();
        lua.set_memory_limit(0)?;
        if let Err(error) = &result
            && describe(error).starts_with("not enough memory")
        {
            self.meter.stop(Overrun::Memory);
        }
        // Otherwise a script that holds a log would spend its time on this one's garbage.
        if lua.used_memory() > self.baseline.get() + SCRIPT_HOLDING_LOGS.memory {
            lua.gc_collect()?;
            self.baseline.set(lua.used_memory());
        }
        self.meter.error().map_or_else(|| result?, Err)
    }

    fn call(
        &self,
        invocation: &Invocation,
        run_command: impl FnMut(Args, &mut Reply) -> Result,
        reply: &mut Reply,
    ) -> mlua::Result<Result> {
        let lua = &self.lua;
        let list = |items: Args| lua.create_sequence_from(items.iter().map(LuaString::wrap));
        let keys = list(invocation.keys)?;
        let args = list(invocation.args)?;
        let run_command = RefCell::new(run_command);
        let protocol = Cell::new(Protocol::Resp2);
        let command = |lua: &Lua, values: MultiValue, raises: bool| {
            let mut command_reply = Reply::new(protocol.get());
            let result = convert::to_command(&values, self.meter.memory())
                .and_then(|argv| run_command.borrow_mut()(&args::borrowed(&argv), &mut command_reply));
            self.meter.check()?;
            match result.and_then(|()| command_reply.check_size(0)) {
                Err(error) if raises => Err(mlua::Error::external(error)),
                result => {
                    command_reply.finish(0, result);
                    convert::to_lua(lua, &mut command_reply.bytes())
                }
            }
        };
        let set_protocol = |_: &Lua, version: i64| {
            let chosen = [Protocol::Resp2, Protocol::Resp3].into_iter().find(|known| *known as i64 == version);
            chosen
                .map(|chosen| protocol.set(chosen))
                .ok_or_else(|| mlua::Error::runtime("RESP version must be 2 or 3."))
        };
        let (succeeded, value, line): (bool, Value, Option<usize>) = lua.scope(|scope| {
            let call = scope.create_function(|lua, values| command(lua, values, true))?;
            let pcall = scope.create_function(|lua, values| command(lua, values, false))?;
            self.runner.call((invocation.function, keys, args, call, pcall, scope.create_function(set_protocol)?))
        })?;
        if succeeded {
            return convert::to_reply(&value, reply, &self.meter, 0).map(Ok);
        }
        let message = value.as_string().map(LuaString::to_string_lossy).unwrap_or_default();
        let place = line.map(|line| format!(" script: {}, on {CHUNK_NAME}:{line}.", invocation.sha));
        Ok(Err((message + &place.unwrap_or_default()).into()))
    }
}
