"""The format of the data in Redis, and the scripts that keep notes, rates and leases.

Every name in a key is a JSON string or a digest, so none can pass for another. Times are in microseconds.

    a2a:format                  FORMAT
    a2a:upgrading               there while runs in the format before are left
    a2a:alive:<instance>        a replica's lease
    a2a:note:<folder><name>     a 16-byte mark of the write, then the note
    a2a:folder:<folder>         its notes' names, by the time at which they expire
    a2a:rate:<caller><rate>     the times of the latest calls

`run_scripts` has the keys of runs.
"""

from hashlib import sha1
from json.encoder import encode_basestring_ascii

FORMAT = 2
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
    def __init__(self, body: str, shared: str = _SHARED) -> None:
        self.source = shared + body
        self.call = (b"EVALSHA", sha1(self.source.encode(), usedforsecurity=False).hexdigest().encode(), b"0")


_NOTE = """
local folder, name = fields(ARGV[1])
local key, names = 'a2a:note:' .. folder .. name, 'a2a:folder:' .. folder
"""

_KEEP = """
local function keep(note)
  call('SET', key, note, 'PX', ARGV[3])
  if folder == '' then return end
  call('ZADD', names, digits(now + ARGV[3] * 1000), name)
  trim(names, digits(now))
  if call('PTTL', names) < tonumber(ARGV[3]) then call('PEXPIRE', names, ARGV[3]) end
end
"""

PUT = Script(f"""{_NOTE}{_KEEP}
if ARGV[4] and call('EXISTS', key) == 1 then return 0 end
keep(ARGV[2])
return 1
""")

# cjson would round the totals to 14 digits.
ADD = Script(f"""{_NOTE}{_KEEP}
local old = call('GET', key)
local totals, members = old and cjson.decode(string.sub(old, {MARK + 1})) or {{}}, {{}}
for counter, amount in pairs(cjson.decode(ARGV[2])) do totals[counter] = (totals[counter] or 0) + amount end
for counter, total in pairs(totals) do
  local value = type(total) == 'number' and string.format('%.17g', total) or cjson.encode(total)
  members[#members + 1] = cjson.encode(counter) .. ':' .. value
end
local note = '{{' .. table.concat(members, ',') .. '}}'
keep(string.rep(' ', {MARK}) .. note)
return note
""")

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
-- Calls from the future mean that the clock was set back, and would count until it had caught up.
if tonumber(call('LINDEX', key, 0) or 0) > now then call('DEL', key) end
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

ALL = (PUT, ADD, DELETE, SCAN, SPEND, BEAT)
