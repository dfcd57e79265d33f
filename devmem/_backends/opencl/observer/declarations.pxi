# What native.pyx uses of the observer's C++.

cdef extern from "hooks/attach.h" namespace "observer":
    ctypedef void *cl_mem
    ctypedef void *cl_context
    ctypedef void *cl_device
    ctypedef void *cl_queue
    ctypedef void *cl_event

    enum:
        CL_MEM_OBJECT_ALLOCATION_FAILURE
        CL_INVALID_OPERATION
        CL_INVALID_BUFFER_SIZE
        OVER_LIMIT
        CL_MEM_READ_WRITE
        CL_MEM_DEVICE_ACCESS
        CL_MEM_HOST_ACCESS

    cdef cppclass Api:
        bool is_pyopencl
        string library

    cdef cppclass Queue:
        cl_queue handle

    cdef cppclass Command:
        cl_event event
        shared_ptr[Queue] queue

    cdef cppclass Lease:
        size_t nbytes
        int made_at, closed_at
        bool is_pooled

    cdef cppclass Misuse:
        pass

    cdef cppclass Backlog:
        size_t nbytes, most

    cdef cppclass Limit:
        int64_t nbytes
        const int64_t *in_use
        const int64_t *external

    cdef cppclass Text "std::u32string":
        const void *data()
        size_t size()

    cdef cppclass Line:
        Text file, function
        int number

    enum Kind "observer::Notice::Kind":
        MEMORY_MADE "observer::Notice::MEMORY_MADE"
        CONTEXT_MADE "observer::Notice::CONTEXT_MADE"
        PROGRAM_HAS_NEW_CONTEXT "observer::Notice::PROGRAM_HAS_NEW_CONTEXT"
        UNHELD "observer::Notice::UNHELD"
        MOVED "observer::Notice::MOVED"
        FAILED "observer::Notice::FAILED"
        REFUSED "observer::Notice::REFUSED"

    cdef cppclass Notice:
        Kind kind
        shared_ptr[Lease] lease
        const Api *api
        cl_context context
        cl_device device
        size_t nbytes
        int32_t code
        Misuse misuse
        vector[Line] lines
        int64_t invocation

    cdef cppclass Refusal:
        Misuse misuse
        shared_ptr[Lease] lease

    cdef cppclass Listener:
        void (*hear)(Notice &) noexcept
        cl_mem (*admit)(Notice &, uint64_t, bool, void *, int32_t *) noexcept
        int (*read_notices)(void *) except -1
        unsigned long main_thread
        bool is_exiting, is_summoned
        SharedCount invocation

    cdef cppclass Records:
        bool is_passive, is_tracking, has_notices
        SharedCount *launch_count
        Backlog backlog

    cdef cppclass HostArrays:
        bool is_counting
        size_t nbytes

    cdef cppclass ThisThread:
        int devmem_calls

    cdef cppclass Attachment:
        const Api *pyopencl
        vector[string] failures
        void (*on_new_library)() noexcept

    Listener listener
    Records records
    ThisThread this_thread
    Attachment attachment
    HostArrays host_arrays

    bool attach()
    void attach_to_new_libraries()
    bool take_notice(Notice &oldest)
    bool give_keepalive(Lease &lease, void *keepalive)
    void *take_keepalive(Lease &lease)
    void *drop_keepalive(Lease &lease)
    Refusal take_refusal()
    void forget_freed(cl_mem handle)
    cl_mem parent_of(const Api &api, cl_mem handle)
    shared_ptr[Lease] adopt_memory(const Api &api, cl_mem handle, int holders)
    shared_ptr[Lease] adopt_svm(void *address)
    void set_line(Lease &lease, int made_at)
    void set_limit(cl_device device, Limit limit)
    vector[pair[int, Backlog]] read_backlog()
    void restart_backlog()
    void note_open_user_event(cl_event event, cl_context context)


cdef extern from "pool.h" namespace "observer":
    cdef cppclass PooledBuffer:
        cl_mem base
        cl_context context
        cl_device device
        void open(cl_mem, size_t, size_t, uint64_t, cl_queue, int, bool, void *)
        void *disown()
        bool keep_for_holders(void *keepalive)
        bool end_if_idle()
        void end(int closed_at)
        bool is_free_for(cl_queue own_queue, bool is_named, bool may_wait)
        vector[shared_ptr[Command]] unfinished()
        void forget()

    bool copy_now(cl_queue, cl_mem, void *host, size_t offset, size_t nbytes, bool is_upload) nogil
    bool read_unordered(cl_queue, cl_mem, void *host, size_t offset, size_t nbytes) nogil
    void allow_nesting(cl_mem view)
    void *keepalive_of(cl_mem handle)
    void *keepalive_of(Lease &lease)
    cl_mem retain_for_the_program(const Api &api, cl_mem handle)
    vector[shared_ptr[Queue]] busy_queues(cl_context context)
    long references_to(cl_queue queue)
    bool may_be_waiting_for_the_program(cl_context context)
    bool is_devmems_context(cl_context context)
    vector[char] device_info(const Api &api, cl_device device, uint32_t name)
    vector[cl_device] all_devices(const Api &api)
