# Acts on the observer's notices, with the help of books.py. native.pyx includes this file.

cdef ProcessTotals _process = None
cdef object _books = None, _intercept = None, _context_made = None
cdef dict _accounts = {}  # By the address of the device.
cdef bint _is_collecting = False
# Its `error` is what a refused allocation is to raise. `failed` is the size of one that the driver refused.
cdef object _thread = threading.local()
cdef bint _has_thread_state = False  # Whether any thread may have either, which saves looking.


def listen(ProcessTotals process not None, books, unsigned long main_thread):
    global _process, _books
    _process, _books, listener.main_thread = process, books, main_thread
    records.launch_count = &process.clock.launch_count


def track(context_made):
    """Count what the libraries allocate by themselves, or with None no longer.

    `context_made(account, address, calls)` returns what to keep for as long as a new context lives.
    """
    global _context_made
    _context_made, records.is_tracking = context_made or _context_made, context_made is not None


def intercept_with(function):
    """Under a limit or the sanitizer, `function` hears of PyOpenCL's allocations before they are counted.

    It is called with the account, the context's address, the size, the flags if a pooled buffer could stand
    for this one, and the address of its first content. It raises, or returns None or a buffer to use in its
    place.
    """
    global _intercept
    _intercept = function


def collect():
    """Act on the notices that have come since the last call, and attach to libraries that have loaded."""
    if _is_attached and not records.is_passive:
        attach_to_new_libraries()
        _catch_up()


cdef int _catch_up() except -1:
    global _is_collecting
    cdef Notice notice
    if _is_collecting or not records.has_notices:  # A second reader could put a free before its allocation.
        return 0
    _is_collecting = True
    try:
        while take_notice(notice):
            _hear(notice, _calls_of(notice))
    finally:
        _is_collecting = False
    return 0


cdef int _read_notices(void *unused) except -1:
    """The main thread runs this between two of the program's instructions, as it runs a signal handler."""
    listener.invocation.fetch_add(1)
    listener.is_summoned = False
    if not listener.is_exiting and not records.is_passive:
        try:
            _catch_up()
        except Exception as error:
            _books.could_not_listen(error)
    return 0


cdef str _text(Text &text):
    return PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, text.data(), text.size())


cdef list _calls_of(Notice &notice):
    cdef size_t index
    cdef Line *line
    cdef list calls = []
    if notice.api != NULL and not notice.api.library.empty():
        calls.append(_books.library_at(notice.api.library))
    for index in range(notice.lines.size()):
        line = &notice.lines[index]
        calls.append(_books.site_at(_text(line.file), line.number, _text(line.function)))
    return calls


cdef _account_of(Notice &notice):
    cdef Loader loader
    cdef Limit limit
    address = <size_t>notice.device
    account = _accounts.get(address)
    if account is None:
        loader = Loader.__new__(Loader)
        loader.api = notice.api
        account, is_lasting = _books.account_of(loader, address)
        if is_lasting:
            _accounts[address] = account
        if is_lasting and _process.run_limit_for is not None:
            limit.nbytes = account.run_limit
            limit.in_use, limit.external = &(<DeviceTotals>account).in_use, &(<DeviceTotals>account).external
            set_limit(notice.device, limit)
    return account


cdef int _keep(Lease *lease, keepalive) except -1:
    if type(keepalive) is Keepalive:
        set_line(lease[0], (<Keepalive>keepalive).allocation.site.number)
    if give_keepalive(lease[0], <void *>keepalive):
        Py_INCREF(keepalive)
    return 0


def parent_address(size_t address):
    """Of the buffer under a sub-buffer or an image, or 0. PyOpenCL's own query fails if that was released."""
    return <size_t>parent_of(attachment.pyopencl[0], <cl_mem>address)


def adopt(size_t address, int holders, bint is_svm, count):
    """Track a memory object or an SVM allocation that `holders` of PyOpenCL's objects stand for.

    `count(nbytes)` puts it on the books, unless it is there already. For SVM it gets no size.
    """
    cdef shared_ptr[Lease] lease
    if is_svm:
        lease = adopt_svm(<void *>address)
    else:
        lease = adopt_memory(attachment.pyopencl[0], <cl_mem>address, holders)
    cdef PyObject *earlier = <PyObject *>keepalive_of(lease.get()[0])
    if lease.get().is_pooled or (earlier != NULL and (<Keepalive>earlier).allocation.state != State.FREED):
        return
    keepalive = count(lease.get().nbytes)
    Py_XDECREF(<PyObject *>drop_keepalive(lease.get()[0]))  # It is from an earlier time of tracking.
    _keep(lease.get(), keepalive)


cdef void _hear_now(Notice &notice) noexcept:
    if notice.kind == UNHELD and not notice.lease.get().is_pooled:
        notice.lease.get().closed_at = _process.sites.user().number
    try:
        _catch_up()  # What a C library did earlier must count earlier, or a peak could be missed.
    finally:
        _hear(notice, None)


cdef int _hear(Notice &notice, list calls) except -1:
    """`calls` is None if it is happening now, in this thread."""
    cdef Lease *lease = notice.lease.get()
    cdef PyObject *keepalive
    if notice.kind == UNHELD:
        Py_XDECREF(<PyObject *>take_keepalive(lease[0]))
    elif notice.kind == REFUSED:
        _books.refused(_refusal(notice.misuse, lease), calls, notice.api.is_pyopencl)
    elif notice.kind == PROGRAM_HAS_NEW_CONTEXT:
        _books.program_has_new_context()
    elif notice.kind == MOVED:
        account = _account_of(notice)
        keepalive = <PyObject *>keepalive_of(lease[0])
        if keepalive != NULL:
            (<Keepalive>keepalive).allocation.count_on(account)
    elif not records.is_tracking or notice.device == NULL:
        pass
    elif notice.kind == MEMORY_MADE:
        _keep(lease, track_external(_account_of(notice), notice.nbytes, 0, calls, -notice.invocation))
        if calls is not None:
            _books.made_by_a_library()
    elif notice.kind == CONTEXT_MADE:
        _keep(lease, _context_made(_account_of(notice), <size_t>notice.context, calls))
    elif calls is not None or notice.code == CL_INVALID_BUFFER_SIZE or _is_second_failure(notice.nbytes):
        _books.failed(_account_of(notice), notice.nbytes, notice.code == OVER_LIMIT, calls)
    return 0


cdef tuple _refusal(Misuse misuse, Lease *lease):
    return <int>misuse, lease.is_pooled, lease.nbytes, lease.made_at, lease.closed_at


cdef bint _is_second_failure(size_t nbytes) except -1:
    """When the driver is full, PyOpenCL collects garbage and tries once more. Only that failure counts."""
    global _has_thread_state
    if vars(_thread).pop("failed", None) == nbytes:
        return True
    _thread.failed, _has_thread_state = nbytes, True
    return False


cdef cl_mem _admit(
    Notice &notice, uint64_t flags, bool is_replaceable, void *content, int32_t *status
) noexcept:
    """PyOpenCL has made memory in this thread. An error cannot pass through it, and so waits in `_thread`."""
    global _has_thread_state
    if not records.is_tracking or notice.device == NULL:
        return NULL
    try:
        if _has_thread_state:
            if isinstance(vars(_thread).get("error"), MemoryError):  # PyOpenCL is trying once more.
                status[0] = CL_MEM_OBJECT_ALLOCATION_FAILURE
                return NULL
            vars(_thread).clear()
        _catch_up()
        account = _account_of(notice)
        if _intercept is not None and not _process.only_counts(False):
            plain_flags = flags if is_replaceable else None
            twin = _intercept(account, <size_t>notice.context, notice.nbytes, plain_flags, <size_t>content)
            if twin is not None:
                return retain_for_the_program(notice.api[0], <cl_mem><size_t>twin.int_ptr)
        _keep(notice.lease.get(), track_external(account, notice.nbytes))
    except BaseException as error:
        _thread.error, _has_thread_state = error.with_traceback(None), True
        is_full = isinstance(error, MemoryError)
        status[0] = CL_MEM_OBJECT_ALLOCATION_FAILURE if is_full else CL_INVALID_OPERATION
    return NULL


def take_error():
    """What devmem raised inside this thread's last allocation by PyOpenCL, or None."""
    return vars(_thread).pop("error", None) if _has_thread_state else None


def take_last_refusal():
    """Why this thread's last call of PyOpenCL was refused, as the fields of a `books.Refusal`. Or None."""
    cdef Refusal refusal = take_refusal()
    return _refusal(refusal.misuse, refusal.lease.get()) if refusal.lease.get() != NULL else None
