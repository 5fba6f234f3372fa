"""The format of the data in Redis, and the scripts that keep it.

Every name in a key is a JSON string, so none can pass for another, and an empty one means "none" or "any".
Times are Redis's own, in microseconds.

    a2a:format                          FORMAT
    a2a:alive:<instance>                a replica's lease
    a2a:run:<id>                        a hash: the record, its labels, and what it has claimed
    a2a:task:<id>                       the run that holds the task
    a2a:context:<key>                   a hash of holder to run
    a2a:runs:<caller>:<skill>:<kind>    run ids by the time of their last write, also under any caller and any skill
    a2a:kinds                           each kind in use: an agent, a state, and whether the run holds a task
    a2a:flow:<id>, a2a:talk:<id>        run ids of one correlation id, and of one context id
    a2a:note:<folder><name>             a 16-byte mark of the write, then the note
    a2a:folder:<folder>                 its notes' names, by the time at which they expire
    a2a:rate:<caller><rate>             the times of the latest calls

Each run is of exactly one kind, so any mix of caller, skill, agent and state is a merge of ready-made lists.
"""

from hashlib import sha1
from json.encoder import encode_basestring_ascii

FORMAT = 1
MARK = 16

_SHARED = r"""
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local function digits(number) return string.format('%d', number) end
local function fields(text)
  local found = {}
  for field in string.gmatch(text, '([^\t]*)\t') do found[#found + 1] = field end
  return unpack(found)
end
-- A few at a time, so that the end of a busy day does not stall the server a retention period later.
local function trim(key, before)
  local stale = call('ZCOUNT', key, '-inf', before)
  if stale > 0 then call('ZREMRANGEBYRANK', key, 0, math.min(stale, 100) - 1) end
end
"""


def quote(name: str | None) -> str:
    return "" if name is None else encode_basestring_ascii(name)


def row(*names: str | None) -> str:
    """Several names as one argument, since each argument costs the client about as much as a short script runs."""
    return "\t".join(map(quote, names)) + "\t"


class Script:
    def __init__(self, body: str) -> None:
        self.source = _SHARED + body
        self.call = (b"EVALSHA", sha1(self.source.encode(), usedforsecurity=False).hexdigest().encode(), b"0")


# The first write is the HSET: a full Redis refuses a script there or not at all.
SAVE = Script(r"""
local id, holder, task, context = fields(ARGV[1])
local labels, ttl, made, late = ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[7]
local key, stamp, cutoff = 'a2a:run:' .. id, digits(now), digits(now - ttl * 1000)
local facts, kept = ARGV[5], ARGV[6]
local old = call('HMGET', key, 'labels', 'holder', 'task', 'context', 'made', 'claimed')
local old_holder, old_task, old_context = old[2] or '', old[3] or '', old[4] or ''

local function lists(labels, task)
  local caller, skill, agent, state, flow, talk = fields(labels)
  local kind = agent .. '\t' .. state .. '\t' .. (task == '' and '' or 'task') .. '\t'
  local keys = {'a2a:runs:::' .. kind, 'a2a:runs:' .. caller .. '::' .. kind, 'a2a:flow:' .. flow}
  if skill ~= '' then
    keys[4], keys[5] = 'a2a:runs::' .. skill .. ':' .. kind, 'a2a:runs:' .. caller .. ':' .. skill .. ':' .. kind
  end
  if talk ~= '' then keys[#keys + 1] = 'a2a:talk:' .. talk end
  return keys, kind
end
local function enter(list, member, score)
  call('ZADD', list, score, member)
  call('PEXPIRE', list, ttl)
  trim(list, cutoff)
end
local function file(id, labels, task, score)
  local keys, kind = lists(labels, task)
  for _, list in ipairs(keys) do enter(list, id, score) end
  enter('a2a:kinds', kind, stamp)
end
local function unfile(id, labels, task)
  for _, list in ipairs((lists(labels, task))) do call('ZREM', list, id) end
end
local function claimed_since(run)
  return late and run and tonumber(call('HGET', 'a2a:run:' .. run, 'claimed') or 0) > made
end

-- A write that is made up for after an outage gives way to whatever has happened since.
local claim = holder ~= '' and not claimed_since(id)
local rival
if claim and task ~= '' then
  local other = call('GET', 'a2a:task:' .. task)
  if other and other ~= id then
    rival = call('HMGET', 'a2a:run:' .. other, 'holder', 'labels', 'stamp')
    rival.id = other
    if not rival[1] then
      rival = nil
    elseif rival[1] ~= holder or claimed_since(other) then
      if not late then return 0 end
      task, rival = '', nil
    end
  end
end
if claim and context ~= '' and late and claimed_since(call('HGET', 'a2a:context:' .. context, holder)) then
  context = ''
end
if late and tonumber(old[5] or 0) > made then
  if not claim then return 1 end
  labels, ARGV[4] = old[1], old[5]
  facts, kept = unpack(call('HMGET', key, 'facts', 'kept'))
end
if not claim then holder = old_holder end
if not claim or task == '' then task = old_task end
if not claim or context == '' then context = old_context end

call('HSET', key, 'facts', facts, 'kept', kept, 'labels', labels, 'stamp', stamp, 'made', ARGV[4],
  'holder', holder, 'task', task, 'context', context, 'claimed', claim and digits(made) or old[6] or '0')
call('PEXPIRE', key, ttl)
if old[1] then unfile(id, old[1], old_task) end
file(id, labels, task, stamp)

if rival then
  call('HSET', 'a2a:run:' .. rival.id, 'task', '')
  unfile(rival.id, rival[2], task)
  file(rival.id, rival[2], '', rival[3])
end
if old_task ~= '' and old_task ~= task then call('DEL', 'a2a:task:' .. old_task) end
if task ~= '' then call('SET', 'a2a:task:' .. task, id, 'PX', ttl) end

if old_context ~= '' and (old_context ~= context or old_holder ~= holder) then
  call('HDEL', 'a2a:context:' .. old_context, old_holder)
end
if context ~= '' then
  local holders = 'a2a:context:' .. context
  local other = call('HGET', holders, holder)
  if other and other ~= id and call('HGET', 'a2a:run:' .. other, 'context') == context then
    call('HSET', 'a2a:run:' .. other, 'context', '')
  end
  call('HSET', holders, holder, id)
  call('PEXPIRE', holders, ttl)
end
return 1
""")

TASK = Script("""
local id = call('GET', 'a2a:task:' .. ARGV[1])
return id and call('HMGET', 'a2a:run:' .. id, 'facts', 'kept') or {false, false}
""")

CONTEXTS = Script("""
local found = {}
for _, context in ipairs(ARGV) do
  local key = 'a2a:context:' .. context
  local held = call('HGETALL', key)
  for index = 1, #held, 2 do
    local facts = call('HGET', 'a2a:run:' .. held[index + 1], 'facts')
    if facts then found[#found + 1] = facts else call('HDEL', key, held[index]) end
  end
end
return found
""")

# Both listings take the filters, the retention, the time of the oldest write wanted, a cursor and a number of runs.
# They answer with a count, where to go on if they stopped early, and the times and records of the newest matches.
_LISTING = """
local caller, skill, agent, state, flow, talk, tasks = fields(ARGV[1])
local oldest = '(' .. digits(math.max(now - ARGV[2] * 1000, tonumber(ARGV[3])))
local cursor, wanted, total, found = ARGV[4], tonumber(ARGV[5]), 0, {}
local function fits(filter, value) return filter == '' or filter == value end
local function answer(rest)
  local page = {}
  for _, run in ipairs(found) do
    page[#page + 1] = digits(run[1])
    page[#page + 1] = call('HGET', 'a2a:run:' .. run[2], 'facts')
  end
  return {total, rest, page}
end
"""

MERGE = Script(
    _LISTING
    + """
local floor = oldest
for _, kind in ipairs(call('ZREVRANGEBYSCORE', 'a2a:kinds', '+inf', oldest)) do
  local its_agent, its_state, task = fields(kind)
  if fits(agent, its_agent) and fits(state, its_state) and (tasks == '' or task ~= '') then
    local list = 'a2a:runs:' .. caller .. ':' .. skill .. ':' .. kind
    total = total + call('ZCOUNT', list, oldest, '+inf')
    local runs = call('ZREVRANGEBYSCORE', list, '(' .. cursor, floor, 'WITHSCORES', 'LIMIT', 0, wanted)
    for index = 1, #runs, 2 do found[#found + 1] = {tonumber(runs[index + 1]), runs[index]} end
    if #runs > 0 then table.sort(found, function(a, b) return a[1] > b[1] end) end
    for index = #found, wanted + 1, -1 do found[index] = nil end
    if #found == wanted then floor = digits(found[wanted][1]) end
  end
end
return answer(false)
"""
)

# A flow or a conversation may be of any length, so it is read a stretch at a time, from ARGV[6] down.
WALK = Script(
    _LISTING
    + """
local list = flow ~= '' and 'a2a:flow:' .. flow or 'a2a:talk:' .. talk
local runs = call('ZREVRANGEBYSCORE', list, '(' .. ARGV[6], oldest, 'WITHSCORES', 'LIMIT', 0, 500)
for index = 1, #runs, 2 do
  local labels, task = unpack(call('HMGET', 'a2a:run:' .. runs[index], 'labels', 'task'))
  if labels and (tasks == '' or task ~= '') then
    local its_caller, its_skill, its_agent, its_state, _, its_talk = fields(labels)
    if fits(caller, its_caller) and fits(skill, its_skill) and fits(agent, its_agent) and fits(state, its_state)
        and fits(talk, its_talk) then
      local stamp = tonumber(runs[index + 1])
      total = total + 1
      if #found < wanted and stamp < tonumber(cursor) then found[#found + 1] = {stamp, runs[index]} end
    end
  end
end
return answer(#runs == 1000 and runs[#runs])
"""
)

_NOTE = """
local folder, name = fields(ARGV[1])
local key, names = 'a2a:note:' .. folder .. name, 'a2a:folder:' .. folder
"""

PUT = Script(
    _NOTE
    + """
if ARGV[4] and call('EXISTS', key) == 1 then return 0 end
call('SET', key, ARGV[2], 'PX', ARGV[3])
if folder ~= '' then
  call('ZADD', names, digits(now + ARGV[3] * 1000), name)
  trim(names, digits(now))
  if call('PTTL', names) < tonumber(ARGV[3]) then call('PEXPIRE', names, ARGV[3]) end
end
return 1
"""
)

# Given a mark, this deletes the note only if that very write made it.
DELETE = Script(
    _NOTE
    + """
if ARGV[2] and call('GETRANGE', key, 0, #ARGV[2] - 1) ~= ARGV[2] then return 0 end
call('ZREM', names, name)
return call('DEL', key)
"""
)

# One JSON object, which the client parses many times faster than a reply with a member for each note.
SCAN = Script(f"""
local members = {{}}
for _, name in ipairs(call('ZRANGEBYSCORE', 'a2a:folder:' .. ARGV[1], digits(now), '+inf')) do
  local note = call('GET', 'a2a:note:' .. ARGV[1] .. name)
  if note then members[#members + 1] = name .. ':' .. string.sub(note, {MARK + 1}) end
end
return '{{' .. table.concat(members, ',') .. '}}'
""")

# A moving window. The answer is the microseconds until these calls would fit, or nothing if they do now.
SPEND = Script("""
local key, limit, window, calls = 'a2a:rate:' .. ARGV[1], tonumber(ARGV[2]), ARGV[3] * 1000000, tonumber(ARGV[4])
if calls > limit then return window end
local blocking = call('LINDEX', key, limit - calls)
if blocking and blocking + window > now then return blocking + window - now end
for _ = 1, calls do call('LPUSH', key, digits(now)) end
call('LTRIM', key, 0, limit - 1)
call('EXPIRE', key, ARGV[3])
return false
""")

# The first write takes no memory, so that a full Redis still renews leases.
BEAT = Script(f"""
if (call('GET', 'a2a:format') or '{FORMAT}') ~= '{FORMAT}' then
  return redis.error_reply('READONLY another release has changed the format')
end
local left = call('PTTL', 'a2a:format')
call('DEL', 'a2a:format')
call('SET', 'a2a:format', '{FORMAT}', 'PX', digits(math.max(left, tonumber(ARGV[3]))))
return call('SET', 'a2a:alive:' .. ARGV[1], 'here', 'PX', ARGV[2])
""")

ALL = (SAVE, TASK, CONTEXTS, MERGE, WALK, PUT, DELETE, SCAN, SPEND, BEAT)
